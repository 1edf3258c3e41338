"""`transform_config`: the matrices that act at run time, on a module's input or output."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from weighbridge.families import family_of
from weighbridge.formats.common.reading import EXPORT_AGAIN, Reader
from weighbridge.formats.common.settings import Settings
from weighbridge.formats.compressed_tensors.config import Targets, target_patterns
from weighbridge.ir.checkpoint import Checkpoint, Json
from weighbridge.ir.dtypes import DENSE_FLOATS, Array, to_float
from weighbridge.ir.findings import UnsupportedError, damaged
from weighbridge.ir.reference import apply_input_transform, apply_output_transform
from weighbridge.ir.scheme import TransformKind
from weighbridge.ir.tensor import Computed, InMemory, Tensor, constant
from weighbridge.ir.transform import Transform, classify, sylvester
from weighbridge.storage import limits

_KINDS = ("hadamard", "random-hadamard", "random-matrix")
_FOLDED = ("weight_input", "weight_output")
_IN_ATTENTION = ("q_attn", "k_cache")
_SIDES = ("input", "output")


@dataclass(frozen=True, eq=False)
class _Rule:
    group: str
    kind: str
    size: int
    randomized: bool
    location: str
    inverse: bool
    targets: Targets
    ignore: Targets

    def covers(self, module: str) -> bool:
        return self.targets.match(module) and not self.ignore.match(module)


class Transforms:
    """Takes the stored matrices from a reader, then applies them to the checkpoint that it produces."""

    def __init__(self, config: Settings, reader: Reader) -> None:
        self._reader, self._file = reader, config.file
        self._family = family_of(reader.source.config)
        self._rules: list[_Rule] = []
        # Rotations of queries and keys, which cancel in the scores and so matter only to a quantized cache.
        self.attention_groups: Json = {}
        self.attention_tensors: dict[str, Tensor] = {}
        groups = config.section("config_groups")
        for name in groups.values:
            self._parse(name, groups.section(name))
        self._stored: dict[tuple[str, str], dict[tuple[str, str], Tensor]] = defaultdict(dict)
        self._known: dict[tuple[object, ...], Transform | None] = {}
        self._take_tensors()

    def apply(self, checkpoint: Checkpoint, dense_modules: list[str]) -> None:
        if self._rules:
            self._refuse_tied([*checkpoint.weights, *dense_modules])
        for module, weight in checkpoint.weights.items() if self._rules else ():
            inputs, outputs = self._both_sides(module, weight.shape)
            kinds = [transform.kind if transform else None for transform in (inputs, outputs)]
            scheme = replace(weight.scheme, input_transform=kinds[0], output_transform=kinds[1])
            checkpoint.weights[module] = replace(
                weight, scheme=scheme, input_transform=inputs, output_transform=outputs
            )
        for module in dense_modules if self._rules else ():
            self._fold_into_dense(checkpoint, module)

    def _refuse_tied(self, modules: list[str]) -> None:
        """Folded into the one matrix of a tied head and embedding, a transform would change both."""
        if self._family.ties_head is False or any(map(self._family.is_head, modules)):
            return
        for module in (self._family.head, *filter(self._family.is_embedding, modules)):
            if any(rule.covers(module) for rule in self._rules):
                raise UnsupportedError(
                    f"{self._file}: a transform acts on {module}, but the head and the embedding share one "
                    "weight. Untie them before applying the transform, and export the model again."
                )

    def _parse(self, name: str, group: Settings) -> None:
        kind, size = (
            group.text("type", choices=_KINDS),
            group.integer("head_dim", 0, most=limits.TRANSFORM_SIZE),
        )
        in_attention = {}
        for entry in group.sections("apply"):
            location = entry.text("location", choices=(*_FOLDED, *_SIDES, *_IN_ATTENTION))
            inverse = entry.flag("inverse", False)
            targets, ignore = entry.names("targets"), entry.names("ignore")
            if location in _IN_ATTENTION:
                in_attention[location] = (inverse, targets, ignore)
            elif location in _SIDES:
                lists = [Targets(names, self._file, self._family) for names in (targets, ignore)]
                self._rules.append(
                    _Rule(name, kind, size, group.flag("randomize", False), location, inverse, *lists)
                )
        if in_attention:
            cancels = kind != "random-matrix" and in_attention.get("q_attn") == in_attention.get("k_cache")
            if not cancels or any(rule.group == name for rule in self._rules):
                raise UnsupportedError(
                    f"{self._file}: the transform {name!r} does not rotate queries and keys alike, "
                    "so no weight can stand for it"
                )
            self.attention_groups[name] = dict(group.values)

    def _take_tensors(self) -> None:
        holders = {f"{rule.group}_{rule.location}": rule for rule in self._rules}
        attention = {f"{group}_{location}" for group in self.attention_groups for location in _IN_ATTENTION}
        for name in list(self._reader.modules) if holders or attention else ():
            owner, _, leaf = name.rpartition(".")
            if leaf in attention:
                parts = self._reader.modules.pop(name)
                self.attention_tensors.update({f"{name}.{part}": tensor for part, tensor in parts.items()})
            elif rule := holders.get(leaf):
                for part in ("weight", "perm"):
                    if (tensor := self._reader.modules[name].pop(part, None)) is not None:
                        self._stored[rule.group, part][owner, rule.location] = tensor

    def _both_sides(self, module: str, shape: tuple[int, ...]) -> tuple[Transform | None, Transform | None]:
        rules = [
            [rule for rule in self._rules if rule.location == side and rule.covers(module)] for side in _SIDES
        ]
        if self._family.is_embedding(module):
            if rules[0]:
                raise UnsupportedError(f"{self._file}: a transform acts on the token ids of {module}")
            return self._compose(module, rules[1], shape[1], transposed=False), None
        # The library runs the input transforms last to first, and the output ones first to last.
        return self._compose(module, rules[0][::-1], shape[1]), self._compose(module, rules[1], shape[0])

    def _compose(
        self, module: str, rules: list[_Rule], width: int, transposed: bool = True
    ) -> Transform | None:
        """The transform of the weight that equals multiplying activations by each rule's matrix in turn."""
        if not rules:
            return None
        sizes = [rule.size or width for rule in rules]
        size = max(sizes)
        if size > limits.TRANSFORM_SIZE:
            raise UnsupportedError(
                f"{self._file}: {module}: transforms larger than {limits.TRANSFORM_SIZE} are not supported"
            )
        if width % size or any(size % smaller for smaller in sizes):
            message = f"a transform of size {size} does not divide the module's width of {width}"
            raise damaged("transform-invalid", message, file=self._file, tensor=module, fix=EXPORT_AGAIN)
        found = [
            (
                rule,
                own,
                self._find(rule, "weight", module, (own, own)),
                self._find(rule, "perm", module, (own,)),
            )
            for rule, own in zip(rules, sizes, strict=True)
        ]
        key = (transposed, *found)
        if key not in self._known:
            if self._reader.source.headers_only:
                kind = TransformKind("shared" if rules[0].kind == "random-matrix" else "signs", size)
                return Transform(kind, constant("F64", (1, size, size), np.nan))
            product = _matrix(*found[0])
            for part in found[1:]:
                following = _matrix(*part)
                product = _repeated(product, max(len(product), len(following)))
                product = product @ _repeated(following, len(product))
            self._known[key] = classify(InMemory("F64", (product.T if transposed else product)[None]))
        return self._known[key]

    def _find(self, rule: _Rule, part: str, module: str, shape: tuple[int, ...]) -> Tensor | None:
        """A matrix that several modules share is saved once, under any of them."""
        if part == "perm" and (not rule.randomized or rule.kind == "random-matrix"):
            return None
        stored = self._stored[rule.group, part]
        own = stored.get((module, rule.location))
        shared = (
            [own]
            if own
            else [t for place, t in stored.items() if t.shape == shape and self._shares(rule, *place)]
        )
        name = f"{module}.{rule.group}_{rule.location}.{part}"
        if not shared:
            if part == "weight" and rule.kind == "hadamard" and shape[0] & (shape[0] - 1) == 0:
                return None
            raise damaged("tensor-missing", "no module stores this transform", file=self._file, tensor=name)
        if shared[0].shape != shape or shared[0].dtype not in (
            DENSE_FLOATS if part == "weight" else ("I64", "I32")
        ):
            raise damaged(
                "tensor-shape", "the transform has the wrong shape or dtype", file=shared[0].file, tensor=name
            )
        if not self._reader.source.headers_only and any(
            not np.array_equal(shared[0].read(), t.read()) for t in shared[1:]
        ):
            message = "the module stores no transform of its own, and those of other modules differ"
            raise damaged("transform-invalid", message, file=self._file, tensor=name, fix=EXPORT_AGAIN)
        return shared[0]

    def _shares(self, rule: _Rule, owner: str, location: str) -> bool:
        # A random matrix and its inverse are separate tensors; Hadamard ones are transposed as they are used.
        return rule.kind != "random-matrix" or any(
            (other.group, other.location, other.inverse) == (rule.group, location, rule.inverse)
            and other.covers(owner)
            for other in self._rules
        )

    def _fold_into_dense(self, checkpoint: Checkpoint, module: str) -> None:
        name = f"{module}.weight"
        tensor = checkpoint.tensors[name]
        by_class_only = [
            rule for rule in self._rules if rule.covers(module) and not rule.targets.by_any_name(module)
        ]
        if (
            by_class_only
            and module.endswith((".gate", ".router"))
            and not self._family.is_block_linear(module)
        ):
            raise UnsupportedError(
                f"{self._file}: whether a transform acts on the router {module} depends on its class, "
                "which the files do not record. Name it in the transform's targets or in its ignore list."
            )
        inputs, outputs = self._both_sides(module, tensor.shape)
        if inputs or outputs:
            checkpoint.tensors[name] = Computed(
                "F32", tensor.shape, partial(_fold_rows, tensor, inputs, outputs)
            )
            checkpoint.derived.add(name)
        if outputs and (bias := checkpoint.tensors.get(f"{module}.bias")) and bias.size == tensor.shape[0]:
            produce = partial(_fold_rows, bias.reshape(bias.size, 1), None, outputs)
            checkpoint.tensors[f"{module}.bias"] = Computed("F32", (bias.size, 1), produce).reshape(bias.size)
            checkpoint.derived.add(f"{module}.bias")


def write_transforms(checkpoint: Checkpoint, other_modules: list[str]) -> tuple[Json, dict[str, Tensor]]:
    """The config groups and tensors for the weights' Hadamard transforms, each matrix stored once."""
    family = family_of(checkpoint.config)
    users: dict[tuple[str, bytes], list[str]] = defaultdict(list)
    matrices: dict[tuple[str, bytes], tuple[Transform, Array]] = {}
    signs: dict[int, Array] = {}
    for module, weight in checkpoint.weights.items():
        for side, transform in zip(_SIDES, (weight.input_transform, weight.output_transform), strict=True):
            if transform is not None:
                if id(transform) not in signs:
                    signs[id(transform)] = np.sign(transform.matrices()[0]).astype(np.int8)
                matrix = signs[id(transform)] if family.is_embedding(module) else signs[id(transform)].T
                key = ("output" if family.is_embedding(module) else side, matrix.tobytes())
                users[key].append(module)
                matrices[key] = (transform, matrix)
    # vLLM wants one group for the output transforms of fused siblings, whose heights may differ. A group
    # without `head_dim` holds one matrix of each size, which spans the module.
    pools: list[dict[int, tuple[str, bytes]]] = []
    spanning: dict[str, list[dict[int, tuple[str, bytes]]]] = defaultdict(list)
    for key, modules in users.items():
        transform = matrices[key][0]
        spans = key[0] == "output" and all(
            checkpoint.weights[module].shape[0] == transform.size and not family.is_embedding(module)
            for module in modules
        )
        open_pools = spanning[transform.kind.name] if spans else []
        pool = next((pool for pool in open_pools if transform.size not in pool), None)
        if pool is None:
            pools.append(pool := {})
            open_pools.append(pool)
        pool[transform.size] = key
    groups: Json = {}
    tensors: dict[str, Tensor] = {}
    everything = {*checkpoint.weights, *other_modules}
    for index, pool in enumerate(pools):
        keys, name = list(pool.values()), f"t{index}"
        transform, side = matrices[keys[0]][0], keys[0][0]
        modules = [module for key in keys for module in users[key]]
        targets = target_patterns(modules, everything, checkpoint)
        groups[name] = {
            "type": "hadamard" if transform.kind.name == "hadamard" else "random-hadamard",
            "head_dim": transform.size if len(pool) == 1 else None,
            "randomize": False,
            "requires_grad": False,
            "precision": "torch.float32",
            "apply": [
                {"targets": targets, "ignore": [], "location": side, "inverse": False},
                {"targets": targets, "ignore": [], "location": f"weight_{side}", "inverse": True},
            ],
        }
        for key in keys:
            tensors[f"{users[key][0]}.{name}_{side}.weight"] = InMemory("F32", matrices[key][1])
    return groups, tensors


def _matrix(rule: _Rule, size: int, stored: Tensor | None, order: Tensor | None) -> Array:
    matrix = sylvester(size).astype(np.float64) if stored is None else stored.read_floats(np.float64)
    if rule.kind == "random-matrix":
        return matrix
    if order is not None:
        index = order.read()
        if not np.array_equal(np.sort(index), np.arange(size)):
            raise damaged("transform-invalid", "a transform's perm is no permutation", file=order.file)
        matrix = matrix[index][:, index]
    return np.asarray((matrix.T if rule.inverse else matrix) * size**-0.5)


def _repeated(matrix: Array, size: int) -> Array:
    return np.kron(np.eye(size // len(matrix)), matrix)


def _fold_rows(
    tensor: Tensor, inputs: Transform | None, outputs: Transform | None, start: int, stop: int
) -> Array:
    block = outputs.size if outputs else 1
    first = start - start % block
    values = to_float(tensor.read_rows(first, stop + -stop % block), tensor.dtype, np.float64)
    if inputs:
        values = apply_input_transform(inputs, values)
    if outputs:
        values = apply_output_transform(outputs, values)
    return values[start - first : stop - first].astype(np.float32)

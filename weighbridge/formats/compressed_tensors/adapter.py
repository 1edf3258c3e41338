"""Reading and writing compressed-tensors checkpoints, and what they can hold."""

import functools
import json
import re
from collections import defaultdict

from weighbridge.families import family_of
from weighbridge.formats.adapter import Adapter, Output, ReadOptions, Site, Target, extras_objection
from weighbridge.formats.common.experts import dense_stacks
from weighbridge.formats.common.naming import dense_matrices, fold, loader_names, unquantized_linears
from weighbridge.formats.common.reading import FLOATS, Module, Reader
from weighbridge.formats.common.settings import Settings, find_quantization
from weighbridge.formats.common.stacked_codes import unstack_modules
from weighbridge.formats.compressed_tensors.arguments import (
    activation_config,
    group_config,
    parse_activations,
)
from weighbridge.formats.compressed_tensors.config import Config, parse_config, target_patterns
from weighbridge.formats.compressed_tensors.keys import KEYS
from weighbridge.formats.compressed_tensors.tensors import (
    packing_era,
    read_weight,
    stored_codes,
    write_weight,
)
from weighbridge.formats.compressed_tensors.transforms import Transforms, write_transforms
from weighbridge.ir.checkpoint import Checkpoint, Json, KVCache
from weighbridge.ir.findings import RefusedError
from weighbridge.ir.name_order import natural_key
from weighbridge.ir.scheme import FP4, FP6, FP8, WHOLE, Scheme
from weighbridge.ir.weight import Weight
from weighbridge.storage.source import Source

_RUNTIME_SCALE = re.compile(r"([qkv]|input|output)_(scale|zero_point|global_scale)")
_ROTATIONS = ("hadamard", "signs")
# vLLM translates exact names to its own more reliably than patterns, so short lists stay exact.
_MOST_NAMES_LISTED = 1000


class CompressedTensors(Adapter):
    name = "compressed-tensors"
    summary = "llm-compressor's format, for vLLM, SGLang and transformers"
    methods = ("compressed-tensors", "compressed_tensors", "sparseml")
    own_files = ("recipe.yaml",)
    known_keys = KEYS
    sharing = "fused"
    shares_global_scale = True
    holds_embeddings = True
    holds_head = True
    global_divides = True

    def recognizes(self, settings: Settings) -> bool:
        # ModelOpt writes config groups too.
        return not settings.has("quant_algo") and any(map(settings.has, ("config_groups", "sparsity_config")))

    def read(self, source: Source, options: ReadOptions) -> Checkpoint:
        settings = find_quantization(source.config, source.config_file)
        assert settings is not None
        config = parse_config(settings, family_of(source.config))
        reader = Reader(source, self.name, self.own_files)
        if settings.where == "compression_config":
            message = "transformers ignores the legacy key compression_config, and leaves the Linears random"
            fix = "Rewrite it with `weighbridge convert SRC DST --to compressed-tensors`."
            reader.note("legacy-config-key", "warning", message, None, fix)
        transforms = Transforms(config.settings.section("transform_config"), reader)
        unstack_modules(reader, stored_codes)
        padded_era = None if source.headers_only else _padded_era(config, reader)

        def read_module(module: Module) -> Weight:
            arguments = config.arguments(module.name, reader.stacked_as.get(module.name, module.name))
            if arguments is None:
                raise module.fault(
                    "module-untargeted", "", "the module is quantized, but no config group covers it"
                )
            return read_weight(module, arguments, padded_era, source.headers_only)

        reader.read_modules(lambda parts: stored_codes(parts) is not None, read_module)
        cache = _read_kv_cache(config, reader, transforms)

        def is_declared(module: str) -> bool:
            return (
                not config.ignore.match(module)
                if module in reader.weights
                else config.declares_quantized(module)
            )

        checkpoint = reader.finish(is_declared)
        checkpoint.kv_cache = cache
        transforms.apply(checkpoint, dense_matrices(checkpoint))
        return checkpoint

    def objection(self, scheme: Scheme, site: Site) -> str | None:
        element, width = scheme.element, scheme.cell_columns
        if scheme.input_transform and scheme.input_transform.name in ("shared", "per-block"):
            return (
                f"vLLM and compressed-tensors disagree on what a {scheme.input_transform.name} matrix means"
            )
        if extra := extras_objection(
            self.name, scheme, input_transforms=_ROTATIONS, output_transforms=_ROTATIONS
        ):
            return extra
        if scheme.zero == "float":
            return "compressed-tensors holds whole zero points only"
        if scheme.granularity == "group" and site.columns % width:
            return f"groups of {width} do not divide the {site.columns} columns"
        if scheme.granularity == "block" and WHOLE in (scheme.cell_rows, width):
            return "a block needs a height and a width"
        if scheme.is_nvfp4:
            return (
                None if scheme.global_scale == "tensor" else "NVFP4 takes exactly one global scale a module"
            )
        if scheme.global_scale:
            return "only NVFP4 has a global scale in compressed-tensors"
        if scheme.is_microscaled and element in (FP4, FP6, FP8):
            return None
        if element.kind == "float" and element != FP8:
            return f"compressed-tensors holds {element} only as NVFP4, MXFP4 or MXFP6 (e2m3)"
        return None if scheme.scale_dtype in FLOATS else f"{element} takes no {scheme.scale_dtype} scales"

    def activation_objection(self, scheme: Scheme) -> str | None:
        activations = scheme.activations
        if activations and activations.peak is not None:
            return "compressed-tensors scales MXFP4 activations by another rule"
        if activations and activations.element.kind == "float" and activations.element not in (FP4, FP6, FP8):
            return f"compressed-tensors has no {activations.element} activations"
        if activations and activations.element == FP4 and activations.group_size != scheme.cell_columns:
            return "FP4 activations need weights in groups of the same size"
        return None

    def kv_objection(self, cache: KVCache) -> str | None:
        if cache.native.keys() - {"groups", "transforms"}:
            return "compressed-tensors has no KV cache of this kind, and one kind for all layers"
        return None

    def write(self, checkpoint: Checkpoint, target: Target) -> Output:
        tensors = dict(checkpoint.tensors)
        for module, weight in checkpoint.weights.items():
            tensors.update({f"{module}.{part}": tensor for part, tensor in write_weight(weight).items()})
        cache = checkpoint.kv_cache
        weightless = list(cache.native.get("groups", {}).values()) if cache else []
        claimed = {entry for group in weightless for entry in group["targets"]}
        if both := sorted(claimed & checkpoint.weights.keys()):
            raise RefusedError(
                f"{both[0]}: a config group of the source quantizes this layer's activations alone. "
                "Leave it out with --exclude, or convert --to dense first."
            )
        ignored = unquantized_linears(checkpoint)
        groups = _config_groups(checkpoint)
        formats = {group["format"] for group in groups.values()}
        rotations, matrices = write_transforms(checkpoint, [*ignored, *dense_matrices(checkpoint)])
        tensors.update(matrices)
        quantization: Json = {
            "quant_method": "compressed-tensors",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision" if formats else "dense",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": [
                *_name_list(ignored, [*checkpoint.weights, *claimed], checkpoint),
                *_stack_patterns(checkpoint),
            ],
        }
        if cache is not None:
            tensors.update(cache.tensors)
            groups.update({f"runtime_{index}": group for index, group in enumerate(weightless)})
            rotations.update(cache.native.get("transforms", {}))
            if cache.scheme:
                quantization["kv_cache_scheme"] = activation_config(cache.scheme)
        if rotations:
            quantization["transform_config"] = {"config_groups": rotations}
        config = checkpoint.config | {"quantization_config": quantization}
        return Output(tensors, config)


def _padded_era(config: Config, reader: Reader) -> bool | None:
    """Which packing the checkpoint's odd widths use, by any module that shows it or else by the version."""
    if all(arguments is None or 32 % arguments.element.bits == 0 for arguments in config.groups.values()):
        return None
    for module, parts in reader.modules.items():
        arguments = config.arguments(module) if "weight_packed" in parts else None
        if arguments and (padded := packing_era(parts, arguments.element.bits)) is not None:
            return padded
    version = re.match(r"(\d{1,6})\.(\d{1,6})\.", str(config.settings.values.get("version")))
    return None if version is None else (int(version[1]), int(version[2])) < (0, 18)


def _read_kv_cache(config: Config, reader: Reader, transforms: Transforms) -> KVCache | None:
    settings = config.settings
    scheme = (
        parse_activations(settings.section("kv_cache_scheme")) if settings.has("kv_cache_scheme") else None
    )
    dense = [
        module
        for module, parts in reader.modules.items()
        if "weight" in parts and len(parts["weight"].shape) == 2
    ]
    groups = config.weightless_groups_by_name(reader.weights, dense)
    native = {"groups": groups, "transforms": transforms.attention_groups}
    native = {key: value for key, value in native.items() if value}
    if scheme is None and not native:
        return None
    tensors = dict(transforms.attention_tensors)
    for module, parts in reader.modules.items():
        for part in [part for part in parts if _RUNTIME_SCALE.fullmatch(part)]:
            if part[0] in "qkv" or groups:
                tensors[f"{module}.{part}"] = parts.pop(part)
    return KVCache(scheme, tensors, native)


def _config_groups(checkpoint: Checkpoint) -> Json:
    family = family_of(checkpoint.config)
    members: dict[str, list[str]] = defaultdict(list)
    describe = functools.cache(lambda scheme: json.dumps(group_config(scheme)))
    # transformers gives experts the first group that says "experts", so `shared_experts` must come later.
    for module in sorted(checkpoint.weights, key=lambda module: family.expert_bank(module) is None):
        members[describe(checkpoint.weights[module].scheme)].append(module)
    everything = {*checkpoint.weights, *dense_matrices(checkpoint)}
    groups = {}
    for index, (text, modules) in enumerate(members.items()):
        # With several groups every target is a pattern: loaders rank classes against patterns differently.
        by_class = len(members) == 1 and not any(map(family.is_embedding, modules))
        # In vLLM, a head is no Linear.
        named = list(filter(family.is_head, modules)) if by_class else modules
        patterns = target_patterns(named, everything, checkpoint)
        groups[f"group_{index}"] = {
            "targets": ["Linear", *patterns] if by_class else patterns,
            **json.loads(text),
        }
    return groups


def _name_list(modules: list[str], others: list[str], checkpoint: Checkpoint) -> list[str]:
    # A bank's aliases name all matrices of an expert, and some of those may be dense.
    excluded = loader_names(checkpoint, others) - (set(modules) - set(others))
    names = loader_names(checkpoint, modules) - excluded
    if len(names) <= _MOST_NAMES_LISTED:
        return sorted(names, key=natural_key)
    return [f"re:{pattern}" for pattern in fold(names, excluded)]


def _stack_patterns(checkpoint: Checkpoint) -> list[str]:
    """All that lies in a bank of dense stacks. vLLM renames an entry that ends in gpt-oss's `down_proj`."""
    dense = {f"{stack.block}.experts" for stack in dense_stacks(checkpoint)}
    if not dense:
        return []
    family = family_of(checkpoint.config)
    names = (loader_names(checkpoint, modules) for modules in (dense, checkpoint.weights))
    banks, others = (set(filter(None, map(family.expert_bank, each))) for each in names)
    return [rf"re:{pattern.removesuffix('$')}\.\d+\." for pattern in fold(banks, others)]


ADAPTER = CompressedTensors()

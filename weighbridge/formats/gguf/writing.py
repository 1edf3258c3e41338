"""A checkpoint's tensors under GGUF's names, with the changes that llama.cpp expects of its family."""

from collections.abc import Iterator, Sequence

import numpy as np

from weighbridge.families import family_of
from weighbridge.formats.common.experts import dense_stacks, split_stacks
from weighbridge.formats.common.stacked_codes import with_members_apart
from weighbridge.formats.gguf.config import HEAD_DIM, LAYERS, TIE, Effect
from weighbridge.formats.gguf.encoding import Encoded, common_type
from weighbridge.formats.gguf.reading import BARE, ONE_ROW, ROUTERS
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.dtypes import CONFIG_NAMES, DENSE_FLOATS
from weighbridge.ir.findings import RefusedError
from weighbridge.ir.rearranged import Concatenated
from weighbridge.ir.rotary_rows import ReorderedHeads
from weighbridge.ir.shifted import shifted
from weighbridge.ir.tensor import InMemory, Tensor, cast
from weighbridge.ir.weight import Factor, Weight
from weighbridge.storage.containers.gguf import GgufFile

_EMBEDDING, _HEAD = "token_embd", "output"


class TensorWriter:
    """Takes what the family's entry lists out of the checkpoint. Whatever is left has no place in GGUF."""

    def __init__(self, checkpoint: Checkpoint, effect: Effect) -> None:
        model = with_members_apart(split_stacks(checkpoint, dense_stacks(checkpoint)))
        self._effect, self._family = effect, family_of(checkpoint.config)
        self.content = GgufFile()
        self.left_out: dict[str, str] = {}
        self._left: dict[str, tuple[str, Weight | Tensor]] = {}
        quantized = {f"{module}.weight": weight for module, weight in model.weights.items()}
        items: list[tuple[str, Weight | Tensor]] = [*model.tensors.items(), *quantized.items()]
        for name, item in items:
            twin, _ = self._left.setdefault(self._family.key(name), (name, item))
            if twin != name:
                raise RefusedError(f"{name} and {twin} are two names of one tensor: remove the stale one")

    def write(self) -> None:
        entry = self._effect.entry
        for kind, module in entry.names.items():
            if kind == _HEAD:
                self._write_head(module)
            else:
                self._write(kind, kind, [module])
        for layer in range(self._effect.settings[LAYERS]):
            for kind, pattern in entry.layer.items():
                numbers = range(self._effect.experts if "#" in pattern else 1)
                modules = [f"model.layers.{layer}.{pattern.replace('#', str(number))}" for number in numbers]
                self._write(f"blk.{layer}.{kind}", kind, modules, is_stack="#" in pattern)
        for name, item in self._left.values():
            if name.endswith(".inv_freq"):
                self.left_out[name] = "llama.cpp computes it"
            elif name.endswith(".bias") and isinstance(item, Tensor) and not item.read_floats().any():
                self.left_out[name] = "a bias of zeros, where the model has none"
            else:
                raise RefusedError(
                    f"{name}: llama.cpp's {entry.architecture} has no place for this tensor, with this config"
                )

    def _write_head(self, module: str) -> None:
        entry, tensors = self._effect.entry, self.content.tensors
        if not self._effect.settings[TIE]:
            if entry.head == "tied":
                raise RefusedError(f"llama.cpp's {entry.architecture} has no head apart from its embedding")
            self._write(_HEAD, _HEAD, [module])
            return
        if stored := self._left.pop(self._family.key(f"{module}.weight"), None):
            self.left_out[stored[0]] = "the head is tied to the embedding"
        if entry.head == "stored" and f"{_EMBEDDING}.weight" in tensors:
            tensors[f"{_HEAD}.weight"] = tensors[f"{_EMBEDDING}.weight"]
            if encoding := self.content.encodings.get(f"{_EMBEDDING}.weight"):
                self.content.encodings[f"{_HEAD}.weight"] = encoding

    def _write(self, stem: str, kind: str, modules: list[str], is_stack: bool = False) -> None:
        for part in ("weight", "bias") if self._effect.has_bias(kind) else ("weight",):
            names = modules if kind in BARE else [f"{module}.{part}" for module in modules]
            found = [self._left.pop(self._family.key(name), (name, None)) for name in names]
            items = [item for _, item in found if item is not None]
            if not items:  # the audit of the result names what the source lacks
                continue
            weights = [item for item in items if isinstance(item, Weight)]
            type_name = common_type(weight.scheme for weight in weights) if weights else None
            if type_name:
                parts: list[Tensor] = [Encoded(weight, type_name) for weight in weights]
                self.content.encodings[f"{stem}.{part}"] = type_name
            else:
                parts = [self._dense(kind, name, item) for name, item in found if isinstance(item, Tensor)]
            if len(parts) != len(names) or len({part.describe() for part in parts}) > 1:
                raise RefusedError(
                    f"{found[0][0]}: GGUF stacks a layer's experts in one type, and some of these are "
                    "missing, dense or unlike the others. Give them one --scheme."
                )
            whole = Concatenated((len(parts), *parts[0].shape), parts) if is_stack else parts[0]
            self.content.tensors[f"{stem}.{part}"] = self._in_order(kind, found[0][0], whole)
            self.content.tensors |= {f"{stem}.{role}": scale for role, scale in self._scales(kind, weights)}

    def _dense(self, kind: str, name: str, tensor: Tensor) -> Tensor:
        if tensor.dtype not in DENSE_FLOATS or len(tensor.shape) not in (1, 2) or not tensor.size:
            raise RefusedError(f"{name}: GGUF has no place for {tensor.describe()} here")
        if kind.endswith("norm") and (offset := self._family.norm_offset(name)):
            return shifted(tensor, offset)
        # llama.cpp adds and multiplies by vectors only in float32.
        if len(tensor.shape) == 1 or kind in ROUTERS or tensor.dtype not in CONFIG_NAMES:
            tensor = cast(tensor, "F32")
        return tensor.reshape(tensor.size) if kind in ONE_ROW else tensor

    def _in_order(self, kind: str, name: str, tensor: Tensor) -> Tensor:
        if kind not in self._effect.entry.pairs_rotary_rows:
            return tensor
        head_rows = self._effect.settings[HEAD_DIM]
        if head_rows % 2 or tensor.shape[0] % head_rows:
            raise RefusedError(f"{name}: {tensor.shape[0]} rows are not whole heads of {head_rows}, in pairs")
        return ReorderedHeads(tensor, head_rows, to_pairs=True)

    def _scales(self, kind: str, weights: Sequence[Weight]) -> Iterator[tuple[str, Tensor]]:
        entry, factors = self._effect.entry, [weight.global_scale for weight in weights]
        if any(factors):
            if kind not in entry.scaled:
                raise RefusedError(
                    f"{weights[0].name}: llama.cpp's {entry.architecture} would run this NVFP4 layer without "
                    "its global scale. Choose another --scheme, such as q4_0 or mxfp4."
                )
            yield "scale", _joined([factor or Factor.of(1.0) for factor in factors])
        if inputs := [weight.input_scale.scale for weight in weights if weight.input_scale]:
            if len(inputs) < len(weights):
                raise RefusedError(
                    f"{weights[0].name}: only some of this layer's experts have an input scale"
                )
            yield "input_scale", _joined(inputs)


def _joined(factors: Sequence[Factor]) -> Tensor:
    return InMemory(
        "F32", np.concatenate([factor.oriented(False).values.read_floats() for factor in factors])
    )

"""FP8 modules and KV-cache scales, under any of their names, into the common form."""

from dataclasses import replace

from weighbridge.families import family_of
from weighbridge.formats.common.reading import FLOATS, Module, Reader
from weighbridge.formats.common.stacked_codes import unstack_modules, unstack_parameters
from weighbridge.formats.fp8.config import USUAL_BLOCK, Config, dynamic_activations
from weighbridge.formats.fp8.dialect import (
    FBGEMM,
    INPUT_SCALE_NAMES,
    SCALE_NAMES,
    Fp4Experts,
    scale_field,
    usual_dialect,
)
from weighbridge.ir.checkpoint import KVCache
from weighbridge.ir.dtypes import DENSE_FLOATS
from weighbridge.ir.findings import UnsupportedError
from weighbridge.ir.scheme import FP4, FP8, FP8_STATIC, WHOLE, Scheme
from weighbridge.ir.tensor import Tensor
from weighbridge.ir.weight import Codes, Packing, StaticScale, Weight

_EXPONENTS = ("F8_E8M0", "U8")
_FP4_BYTES = ("I8", "U8", "F4_X2")
_MXFP4 = Scheme(FP4, 1, 32, "F8_E8M0")
# What a stack such as `gate_up_proj_scale_inv` leaves of the name.
_STACKED_SCALE = "scale_inv"
# By how the model type starts. Loaders disagree on which rows these scales belong to.
_SHARDED_ATTENTION = "mimo_v2"


class WeightReader:
    """Reads the modules, and learns the checkpoint's dialect from them."""

    def __init__(self, reader: Reader, config: Config) -> None:
        self._reader, self._config = reader, config
        self._family = family_of(reader.source.config)
        self.dialect = replace(
            usual_dialect(reader.source.config),
            promises_powers_of_two=config.promises_powers_of_two,
            activation_cap=config.activation_cap,
        )

    def read_all(self) -> None:
        reader = self._reader
        unstack_parameters(reader)
        unstack_modules(reader, lambda parts: parts.get("weight") if _is_quantized(parts) else None)
        reader.read_modules(_is_quantized, self._read)
        for name in reader.cuts.keys() & reader.weights.keys():
            weight = reader.weights[name]
            if weight.scheme.cell_columns == WHOLE and weight.scheme.cell_rows > 1:
                # Gate and up had a scale each, which is now the scale of a whole tensor.
                reader.weights[name] = replace(weight, scheme=replace(weight.scheme, cell_rows=WHOLE))
        if any(map(self._family.expert_bank, reader.weights)):
            self._learn(experts="stacked" if reader.stacked_as else "split")

    def _read(self, module: Module) -> Weight:
        stored = module.tensors.get("weight")
        if stored is not None and stored.dtype in ("F8_E4M3FNUZ", "F8_E5M2", "F8_E5M2FNUZ"):
            raise UnsupportedError(
                f"{stored.file}: {module.name}: FP8 weights of the type {stored.dtype} are not supported. "
                "Weighbridge reads F8_E4M3."
            )
        if stored is not None and stored.dtype in _FP4_BYTES and self._family.expert_bank(module.name):
            return self._read_fp4(module)
        stored = module.take_matrix("weight", ("F8_E4M3",))
        shape, part = (stored.shape[0], stored.shape[1]), self._scale_name(module)
        scheme = Scheme(FP8, *self._cell(module, part, shape), "F32")
        scales = self._take_scales(module, part, scheme.grid(*shape))
        scheme = replace(scheme, scale_dtype=scales.dtype)
        codes = Codes(stored, Packing.STREAM, FP8.bits, *shape)
        if self._family.is_embedding(module.name):
            return Weight(module.name, shape, scheme, codes, scales)
        if module.name not in self._reader.stacked_as:
            self._learn(**{scale_field(scheme): part})
        self._learn(scale_dtypes=self.dialect.scale_dtypes | {scales.dtype})
        input_scale = self._take_input_scale(module)
        activations = FP8_STATIC if input_scale else dynamic_activations(scheme)
        scheme = replace(scheme, activations=activations)
        return Weight(module.name, shape, scheme, codes, scales, input_scale=input_scale)

    def _read_fp4(self, module: Module) -> Weight:
        packed, part = module.take_matrix("weight", _FP4_BYTES), self._scale_name(module)
        shape = (packed.shape[0], 2 * packed.shape[1])
        scales = module.take(part, _EXPONENTS, _MXFP4.grid(*shape))
        setting = ("store_dtype", "mxfp4") if self._config.has_store_dtype else Fp4Experts().setting
        name = Fp4Experts().scale_name if part == _STACKED_SCALE else part
        self._learn(fp4_experts=Fp4Experts(setting, packed.dtype, name, scales.dtype))
        codes = Codes(packed.view("U8"), Packing.STREAM, FP4.bits, *shape)
        return Weight(module.name, shape, _MXFP4, codes, scales.view("F8_E8M0"))

    def _scale_name(self, module: Module) -> str:
        """The name under which the module has its scales, or else the one under which it lacks them."""
        names = [name for name in (*SCALE_NAMES, _STACKED_SCALE) if name in module.tensors]
        if len(names) > 1:
            message = f"the module also has {names[0]}, and loaders differ in which of the two they read"
            raise module.fault("tensor-duplicated", names[1], message, module.tensors[names[1]])
        usual = self.dialect.block_scale if self._config.block else self.dialect.tensor_scale
        return names[0] if names else usual

    def _cell(self, module: Module, part: str, shape: tuple[int, int]) -> tuple[int, int]:
        """A block's size comes from the config, since shapes cannot show a partial block at the edge."""
        config, scales = self._config, module.tensors.get(part)
        if config.method == FBGEMM:
            return 1, WHOLE
        if scales is None:
            return config.block or (WHOLE, WHOLE)
        is_table = self._family.is_embedding(module.name) and scales.size == 1
        if config.block and not is_table:
            return config.block
        if config.block_is_unsaid and scales.shape == Scheme(FP8, *USUAL_BLOCK, "F32").grid(*shape):
            return USUAL_BLOCK
        if scales.size == 2 < shape[0] and module.name in self._reader.cuts:
            return shape[0] // 2, WHOLE
        return (1, WHOLE) if scales.size == shape[0] > 1 else (WHOLE, WHOLE)

    def _take_scales(self, module: Module, part: str, grid: tuple[int, int]) -> Tensor:
        stored = module.tensors.get(part)
        has_spare_rows = stored and stored.shape[1:] == grid[1:] and stored.shape[0] > grid[0]
        if stored and has_spare_rows and self._family.model_type.startswith(_SHARDED_ATTENTION):
            raise UnsupportedError(
                f"{stored.file}: {module.name}: MiMo V2's FP8 attention, whose blocks start anew in each "
                "tensor-parallel shard, is not supported. Dequantize the model with its own code first."
            )
        # Whether a single row or column of a stack's scales was transposed makes no difference.
        if stored and module.name in self._reader.stacked_as and 1 in grid and stored.shape == grid[::-1]:
            module.tensors[part] = stored.reshape(*grid)
        scales = module.take(part, (*FLOATS, *_EXPONENTS), grid)
        return scales.view("F8_E8M0") if scales.dtype == "U8" else scales

    def _take_input_scale(self, module: Module) -> StaticScale | None:
        part = next((name for name in INPUT_SCALE_NAMES if name in module.tensors), self.dialect.input_scale)
        if not self._config.is_static:
            module.discard(part, "the activations are dynamic, so loaders do not use it")
            return None
        if module.name not in self._reader.stacked_as:
            self._learn(input_scale=part)
        return StaticScale(module.take_factor(part))

    def _learn(self, **facts: object) -> None:
        if any(getattr(self.dialect, name) != value for name, value in facts.items()):
            self.dialect = replace(self.dialect, **facts)  # type: ignore[arg-type]


def take_kv_cache(reader: Reader, config: Config) -> KVCache | None:
    """Servers use these scales whenever they run an FP8 cache, whether or not the config mentions them."""
    tensors: dict[str, Tensor] = {}
    for name, parts in reader.modules.items():
        parent, _, leaf = name.rpartition(".")
        is_projection = leaf in ("q_proj", "k_proj", "v_proj")
        serves = {"k_scale": "k", "v_scale": "v", "q_scale": "q", "kv_scale": "kv"}
        serves |= {"output_scale": leaf[0]} if is_projection else {}
        for part in [part for part in parts if part in serves and parts[part].size == 1]:
            with reader.source.surviving_damage():
                module = reader.module(name)
                scale = module.take(part, FLOATS, (1,))
                for side in serves[part]:
                    other = tensors.setdefault(f"{parent if is_projection else name}.{side}_scale", scale)
                    if other is not scale and other.read_floats()[0] != scale.read_floats()[0]:
                        message = "this KV-cache scale is also stored under another name, with another value"
                        raise module.fault("tensor-duplicated", part, message, scale)
    return KVCache(FP8_STATIC, tensors) if tensors or config.has_kv_cache else None


def _is_quantized(parts: dict[str, Tensor]) -> bool:
    """A plain `scale` proves nothing: some norms and routers have a parameter of that name."""
    weight = parts.get("weight")
    if weight is not None and len(weight.shape) > 1 and weight.dtype not in DENSE_FLOATS:
        return True
    return any(name in parts for name in SCALE_NAMES if name != "scale")

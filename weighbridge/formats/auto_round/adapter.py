"""Reading auto-round checkpoints."""

from weighbridge.families import family_of
from weighbridge.formats.adapter import Adapter, ReadOptions
from weighbridge.formats.auto_round.config import COMPANION, KEYS, MINIFLOATS, Config
from weighbridge.formats.auto_round.floats import read_floats
from weighbridge.formats.auto_round.integers import read_integers
from weighbridge.formats.common.naming import dense_matrices
from weighbridge.formats.common.reading import FLOATS, STALE_CONFIG, Module, Reader
from weighbridge.ir.checkpoint import Checkpoint, KVCache
from weighbridge.ir.scheme import FP8_STATIC
from weighbridge.ir.weight import Weight
from weighbridge.storage.source import Source

_MARKS = frozenset(("qweight", "weight_packed", "weight_scale", "weight_scale_inv"))


class AutoRound(Adapter):
    name = "auto-round"
    summary = "Intel auto-round's integers of 2 to 8 bits, NVFP4, MXFP4, MXFP8 and block FP8"
    methods = ("auto-round", "auto_round", "intel/auto-round")
    own_files = (COMPANION,)
    known_keys = KEYS
    writable = False
    turns_conv1d = True

    def read(self, source: Source, options: ReadOptions) -> Checkpoint:
        config, reader = Config(source), Reader(source, self.name, self.own_files)

        def read_module(module: Module) -> Weight:
            declared = config.declared(module.name)
            if "qweight" not in module.tensors:
                return read_floats(module, declared, config)
            if config.packing == MINIFLOATS:
                raise config.unsupported("mixture of integer and floating-point packings")
            return read_integers(module, declared, config, reader)

        reader.read_modules(lambda parts: not _MARKS.isdisjoint(parts), read_module)
        cache = _read_kv_cache(config, reader)
        checkpoint = reader.finish()
        checkpoint.kv_cache = cache
        _check_dense_layers(checkpoint, config, reader)
        return checkpoint


def _read_kv_cache(config: Config, reader: Reader) -> KVCache | None:
    settings = config.settings
    if not settings.has("static_kv_dtype"):
        return None
    dtype, cells = settings.text("static_kv_dtype"), settings.text("static_kv_granularity", "tensor")
    if dtype.removeprefix("torch.") not in ("fp8", "float8_e4m3fn") or cells != "tensor":
        raise config.unsupported(f"KV cache of {dtype[:80]} with a scale for each {cells[:80]}")
    tensors = {}
    for name, parts in reader.modules.items():
        for part in sorted(parts.keys() & {"k_scale", "v_scale"}):
            with reader.source.surviving_damage():
                tensors[f"{name}.{part}"] = reader.module(name).take(part, FLOATS, (1,))
    return KVCache(FP8_STATIC, tensors)


def _check_dense_layers(checkpoint: Checkpoint, config: Config, reader: Reader) -> None:
    """auto-round itself writes entries for layers that it then leaves dense, which is only a warning."""
    family = family_of(checkpoint.config)
    for module in dense_matrices(checkpoint):
        declared = config.declared(module)
        is_covered = declared.origin == "name" or (family.is_block_linear(module) and config.covers(module))
        if not is_covered or declared.is_dense:
            continue
        message = "the config calls this layer quantized, but it is stored dense"
        if checkpoint.weights:
            reader.note("config-conflict", "warning", message, module, "Give it 16 bits in extra_config.")
        else:
            reader.note("dense-layer-not-ignored", "error", message, module, STALE_CONFIG)


ADAPTER = AutoRound()

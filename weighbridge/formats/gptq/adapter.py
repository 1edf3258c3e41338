"""Reading and writing GPTQ checkpoints, and what they can hold."""

from weighbridge.formats.adapter import Adapter, Output, ReadOptions, Site, Target, extras_objection
from weighbridge.formats.common.companion import has_companion
from weighbridge.formats.common.gptq_keys import GPTQ_KEYS
from weighbridge.formats.common.packed_words import V1, V2, read_column_stream
from weighbridge.formats.common.reading import Reader
from weighbridge.formats.common.transposed import cell_objection
from weighbridge.formats.gptq.config import BITS, COMPANION, Config, write_config
from weighbridge.formats.gptq.tensors import write_weight
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.scheme import Scheme
from weighbridge.storage.source import Source
from weighbridge.storage.text import json_bytes


class Gptq(Adapter):
    name = "gptq"
    summary = "2, 3, 4 and 8 bit integers, for GPTQModel, transformers and vLLM"
    methods = ("gptq",)
    own_files = (COMPANION, "quant_log.csv")
    known_keys = GPTQ_KEYS
    sharing = "fused"
    turns_conv1d = serves_conv1d = turns_embeddings = True
    holds_head = True

    def detect(self, source: Source, method: str | None) -> bool:
        # AutoGPTQ left config.json alone.
        is_undeclared = method is None and has_companion(source, COMPANION)
        return method in self.methods or (
            is_undeclared and any(n.endswith(".qweight") for n in source.tensors)
        )

    def read(self, source: Source, options: ReadOptions) -> Checkpoint:
        config, reader = Config(source), Reader(source, self.name, self.own_files)
        reader.read_modules(
            lambda parts: "qweight" in parts,
            lambda module: read_column_stream(module, config.layer(module.name), config.version, reader),
        )
        # Loaders know from the architecture or the tensors which layers are dense; only a wrong skip harms.
        return reader.finish(lambda module: module in reader.weights and not config.skips(module))

    def objection(self, scheme: Scheme, site: Site) -> str | None:
        element = scheme.element
        if extra := extras_objection(self.name, scheme, reordering=True):
            return extra
        if element.kind != "int" or element.bits not in BITS:
            return f"GPTQ holds integers of 2, 3, 4 or 8 bits, not {element}"
        for axis, length in (("rows", site.rows), ("columns", site.columns)):
            if length * element.bits % 32:
                return f"{length} {axis} of {element.bits}-bit codes do not fill GPTQ's 32-bit words"
        return cell_objection("GPTQ", scheme, site)

    def write(self, checkpoint: Checkpoint, target: Target) -> Output:
        # Version 1 cannot hold a zero point of 0, and GPTQModel trusts asymmetric ones only from itself.
        version = V2 if any(weight.scheme.zero for weight in checkpoint.weights.values()) else V1
        tensors = dict(checkpoint.tensors)
        for module, weight in checkpoint.weights.items():
            tensors |= {f"{module}.{part}": tensor for part, tensor in write_weight(weight, version).items()}
        settings = write_config(checkpoint, version)
        return Output(
            tensors,
            checkpoint.config | {"quantization_config": settings},
            {COMPANION: json_bytes(settings)},
        )


ADAPTER = Gptq()

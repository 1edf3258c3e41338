"""Reading and writing AWQ checkpoints in the GEMM layout, and what they can hold."""

from weighbridge.families import family_of
from weighbridge.formats.adapter import Adapter, Output, ReadOptions, Site, Target, extras_objection
from weighbridge.formats.awq.scaled_activations import take_scaled_activations
from weighbridge.formats.common.companion import has_companion, read_companion
from weighbridge.formats.common.exclusions import dense_names
from weighbridge.formats.common.gptq_keys import GPTQ_KEYS
from weighbridge.formats.common.packed_words import read_interleaved, with_nibbles
from weighbridge.formats.common.reading import Reader
from weighbridge.formats.common.settings import (
    KnownKeys,
    Settings,
    find_quantization,
    refuse_unstored_rotation,
)
from weighbridge.formats.common.substrings import Substrings
from weighbridge.formats.common.transposed import (
    cell_objection,
    group_width,
    zero_words,
)
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import RefusedError, UnsupportedError, damaged
from weighbridge.ir.rearranged import transposed
from weighbridge.ir.scheme import Scheme, integer
from weighbridge.kernels.codes import as_interleaved
from weighbridge.kernels.fields import INTERLEAVE
from weighbridge.storage.source import Source

_COMPANION = "quant_config.json"
_GPTQMODEL_COMPANION = "quantize_config.json"
_INT4 = integer(4)


class Awq(Adapter):
    name = "awq"
    summary = "4 bit integers in AutoAWQ's GEMM layout, for vLLM, SGLang and transformers"
    methods = ("awq",)
    own_files = (_COMPANION, _GPTQMODEL_COMPANION)
    known_keys = GPTQ_KEYS | KnownKeys("w_bit q_group_size zero_point version modules_to_not_convert")
    sharing = "model"
    turns_conv1d = serves_conv1d = True
    sharing_required = True

    def detect(self, source: Source, method: str | None) -> bool:
        # Early AutoAWQ left config.json alone.
        is_undeclared = method is None and has_companion(source, _COMPANION)
        return method in self.methods or (
            is_undeclared and any(n.endswith(".qweight") for n in source.tensors)
        )

    def read(self, source: Source, options: ReadOptions) -> Checkpoint:
        settings = find_quantization(source.config, source.config_file) or read_companion(source, _COMPANION)
        if settings is None:
            raise damaged("file-missing", "the file is missing", file=_COMPANION, fix="Download it again.")
        _refuse_other_layouts(settings)
        for part in filter(None, (settings, read_companion(source, _GPTQMODEL_COMPANION))):
            refuse_unstored_rotation(part)
        width = group_width(settings, "q_group_size" if settings.has("q_group_size") else "group_size")
        has_zeros = settings.flag("zero_point", True)
        skipped = Substrings(settings.names("modules_to_not_convert"))
        reader = Reader(source, self.name, self.own_files)
        reader.read_modules(
            lambda parts: "qweight" in parts,
            lambda module: read_interleaved(module, width, has_zeros, source.headers_only),
        )
        take_scaled_activations(reader)
        # vLLM also finds dense layers by their tensors, so only a wrong skip does harm.
        return reader.finish(lambda module: module in reader.weights and not skipped.match(module))

    def objection(self, scheme: Scheme, site: Site) -> str | None:
        if extra := extras_objection(self.name, scheme):
            return extra
        if scheme.element != _INT4:
            return f"AWQ holds 4-bit integers, not {scheme.element}"
        if site.rows % 8:
            return f"AWQ needs a multiple of 8 rows, not {site.rows}"
        if site.columns % (scheme.cell_columns or 1):
            return f"groups of {scheme.cell_columns} do not divide the {site.columns} columns"
        return cell_objection("AWQ", scheme, site)

    def write(self, checkpoint: Checkpoint, target: Target) -> Output:
        widths = {weight.scheme.cell_columns or -1 for weight in checkpoint.weights.values()}
        if len(widths) > 1:
            raise RefusedError(
                f"AWQ has one group size for the whole model, and this one has {sorted(widths)}"
            )
        tensors = dict(checkpoint.tensors)
        for module, weight in checkpoint.weights.items():
            zeros = zero_words(weight, _INT4.midpoint)
            if weight.zeros is not None:
                zeros = with_nibbles(zeros, INTERLEAVE)
            tensors[f"{module}.qweight"] = as_interleaved(weight.codes)
            tensors[f"{module}.qzeros"] = transposed(zeros)
            tensors[f"{module}.scales"] = transposed(weight.scales)
        dense = dense_names(checkpoint)
        dense.pop(family_of(checkpoint.config).head, None)
        settings = {
            "quant_method": "awq",
            "version": "gemm",
            "bits": _INT4.bits,
            "group_size": next(iter(widths), 128),
            "zero_point": True,
            "modules_to_not_convert": list(dense) or _placeholder_list(checkpoint),
        }
        config = checkpoint.config | {"quantization_config": settings}
        return Output(tensors, config)


def _placeholder_list(checkpoint: Checkpoint) -> list[str] | None:
    """Given no list, vLLM skips all that lies in a module with a plain tensor, such as a linear attention."""
    owners = Substrings(
        {name.rpartition(".")[0] or name for name in checkpoint.tensors} - checkpoint.weights.keys()
    )
    return [family_of(checkpoint.config).head] if any(map(owners.match, checkpoint.weights)) else None


def _refuse_other_layouts(settings: Settings) -> None:
    bits = settings.integer("w_bit" if settings.has("w_bit") else "bits", least=1, most=32)
    others = {settings.text(key, "gemm") for key in ("version", "format", "checkpoint_format")} - {"gemm"}
    others |= {settings.text("backend", "")} & {"llm-awq"}
    if others or bits != _INT4.bits:
        found = f"the layout {min(others)!r}" if others else f"{bits} bits"
        raise UnsupportedError(
            f"{settings.file}: AWQ with {found} is not supported. Use a 4-bit GEMM release of the model."
        )


ADAPTER = Awq()

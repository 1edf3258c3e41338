"""Reading and writing llama.cpp's GGUF: one file with the tensors, the config and the tokenizer."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from weighbridge.families.gguf import gguf_entries
from weighbridge.formats.adapter import Adapter, Output, ReadOptions, Site, Target, extras_objection
from weighbridge.formats.common.experts import restacked
from weighbridge.formats.common.text_decoder import decoder_config, text_decoder
from weighbridge.formats.common.tokenizer_files import FAST
from weighbridge.formats.gguf import config as configs
from weighbridge.formats.gguf.encoding import BLOCK, block_type
from weighbridge.formats.gguf.keys import Keys
from weighbridge.formats.gguf.reading import model_dtype, read_tensors
from weighbridge.formats.gguf.side_files import unpack_side_files
from weighbridge.formats.gguf.writing import TensorWriter
from weighbridge.ir.checkpoint import Checkpoint, Dialect, Json, text_config
from weighbridge.ir.dtypes import CONFIG_NAMES
from weighbridge.ir.findings import CheckpointError, Finding, UnsupportedError
from weighbridge.ir.scheme import FP4, NVFP4_ACTIVATIONS, Scheme
from weighbridge.ir.weight import Weight
from weighbridge.storage import inventory
from weighbridge.storage.containers.gguf import TENSOR_TYPES, GgufFile, Metadata
from weighbridge.storage.source import Source

_QUANTIZATION_VERSION = 2
# Keys that describe the file at hand, and so are never copied to another.
_OF_THE_FILE = ("general.alignment", "general.file_type", "general.quantization_version")
_FILE_TYPES = {"F32": "ALL_F32", "MXFP4": "MOSTLY_MXFP4_MOE"}


@dataclass(frozen=True, slots=True, eq=False)
class _Carried(Dialect):
    """A GGUF source's own tokenizer and description, which another GGUF file takes as they are."""

    metadata: Metadata


class Gguf(Adapter):
    name = "gguf"
    summary = "One file with the tokenizer inside, for llama.cpp and what is built on it"
    destinations = ("gguf",)
    model_types = tuple(gguf_entries())
    stored_bits = (4, 5, 8)
    holds_unquantized = True
    holds_embeddings = True
    holds_head = True
    packs_any_matrix = True
    default_scheme = "q4_0"
    # GGUF has no setting for these activations: llama.cpp chooses by the hardware.
    scheme_aliases = (("mxfp4", "mxfp4a16"), ("nvfp4", "nvfp4a16"))

    def detect(self, source: Source, method: str | None) -> bool:
        return source.metadata is not None

    def read(self, source: Source, options: ReadOptions) -> Checkpoint:
        if not source.metadata:
            raise UnsupportedError(f"{source.origin.label}: none of the GGUF file's keys could be read")
        content, file = GgufFile(source.metadata, source.tensors, source.encodings), str(source.origin.root)
        entry = configs.stored_entry(content.metadata, file)
        keys = Keys(content.metadata, entry.architecture, file)
        effect = configs.stored_effect(content, entry, keys)
        config = configs.config_of(effect, content.metadata, CONFIG_NAMES[model_dtype(content, effect)])
        checkpoint = Checkpoint(self.name, source.origin, config, {}, {}, unknown_settings=keys.untaken())
        checkpoint.notes += source.notes
        for key, value in checkpoint.unknown_settings.items():
            message = "this key of the model is not understood, and no check takes it into account"
            checkpoint.notes.append(
                Finding("setting-unknown", "warning", message, file, key, None, value[:80])
            )
        read_tensors(checkpoint, source, content, effect)
        base = options.open_base(None)
        known = options.compared_config or (base.config if base else {})
        if respelled := configs.in_spelling_of(decoder_config(known), effect):
            checkpoint.config, effect, changed = respelled
            if (changed := [key for key in changed if key != configs.TIE]) and not options.compared_config:
                message = "the file's settings differ from the base model's, and the file's are used"
                checkpoint.notes.append(
                    Finding("base-disagrees", "warning", message, found=", ".join(changed))
                )
        elif base and not options.compared_config:
            found = str(base.config.get("model_type"))[:60]
            message, fix = (
                "the base is another kind of model",
                "Name the model that was converted with --base.",
            )
            error = Finding("base-mismatch", "error", message, file, None, entry.model_type, found, fix)
            source.report(CheckpointError(error))
        checkpoint.notes += effect.notes()
        _add_tokenizer(checkpoint, source, content.metadata, base, options)
        return restacked(checkpoint)

    def dialect(self, source: Checkpoint) -> Dialect | None:
        return source.dialect if isinstance(source.dialect, _Carried) else None

    def part_held(self, model: Checkpoint) -> Checkpoint:
        return (
            text_decoder(model) if text_config(model.config).get("model_type") in self.model_types else model
        )

    def objection(self, scheme: Scheme, site: Site) -> str | None:
        if extra := extras_objection(self.name, scheme, centers=True):
            return extra
        type_name = block_type(scheme)
        if type_name is None or scheme.global_scale not in (None, "tensor" if scheme.is_nvfp4 else None):
            return "none of the GGUF types that Weighbridge writes holds such codes"
        if site.columns % (block := TENSOR_TYPES[type_name].block_weights):
            return f"blocks of {block} do not divide the {site.columns} columns"
        if scheme.element != FP4 and (scheme.cell_rows != 1 or scheme.cell_columns % BLOCK):
            return f"{type_name} has a scale for each {BLOCK} weights of a row, and no K-quant is written"
        return None if scheme.element == FP4 or scheme.scale_dtype == "F16" else "GGUF has float16 scales"

    def activation_objection(self, scheme: Scheme) -> str | None:
        if scheme.is_nvfp4 and scheme.activations == NVFP4_ACTIVATIONS and not scheme.output_activations:
            return None
        return "GGUF holds no activation quantization but NVFP4's"

    def settle(self, weight: Weight, target: Target) -> tuple[Weight, str | None]:
        """Zero points that are all the midpoint would cost a bit for nothing."""
        zeros, scheme = weight.zeros, weight.scheme
        if (
            zeros is None
            or scheme.centered
            # The first row settles nearly every module, and new codes are rounded only as they are read.
            or (zeros.pick_rows([0]) != scheme.element.midpoint).any()
            or any((tile != scheme.element.midpoint).any() for tile in zeros.tiles())
        ):
            return weight, None
        return replace(weight, scheme=replace(scheme, zero=None), zeros=None), None

    def write(self, checkpoint: Checkpoint, target: Target) -> Output:
        from weighbridge.formats.gguf.tokenizer import tokenizer_metadata

        effect = configs.stated_effect(checkpoint.config)
        metadata, rope_tensors = configs.model_content(effect)
        writer = TensorWriter(checkpoint, effect)
        writer.write()
        content = writer.content
        content.tensors |= rope_tensors
        if isinstance(target.dialect, _Carried) and target.splitting_rule is None:
            carried = target.dialect.metadata
        else:
            rows = effect.settings["vocab_size"]
            carried = tokenizer_metadata(
                checkpoint.side_files, checkpoint.config, rows, target.splitting_rule
            )
        content.metadata = metadata | _description(content) | carried | metadata
        others = (name for name in checkpoint.side_files if not inventory.is_read_by_loaders(name))
        left_out = writer.left_out | dict.fromkeys(
            others, "a GGUF file holds only the model and its tokenizer"
        )
        notes = [*effect.notes(), *map(_widened, filter(_is_widened, checkpoint.weights.values()))]
        return Output(config=checkpoint.config, gguf=content, left_out=left_out, notes=notes)


def _add_tokenizer(
    checkpoint: Checkpoint, source: Source, metadata: Metadata, base: Checkpoint | None, options: ReadOptions
) -> None:
    """A comparison is about the file's own tokenizer. Otherwise that of a base model is the better one."""
    has_own = "tokenizer.ggml.tokens" in metadata
    if base and base.side_files and not (has_own and options.compared_config):
        kept = filter(inventory.is_read_by_loaders, base.side_files)
        checkpoint.base, checkpoint.side_files = base.origin, {name: base.side_files[name] for name in kept}
        return
    own = (key for key in metadata if key.startswith(("tokenizer.", "general.")) and key not in _OF_THE_FILE)
    checkpoint.dialect = _Carried({key: metadata[key] for key in own})
    if options.unpacks_side_files:
        try:
            with source.surviving_damage():
                checkpoint.side_files = unpack_side_files(metadata)
        except UnsupportedError as error:
            checkpoint.notes.append(_unread(str(error)))
        if checkpoint.side_files and FAST not in checkpoint.side_files:
            named = (str(metadata.get(f"tokenizer.ggml.{key}"))[:40] for key in ("model", "pre"))
            checkpoint.notes.append(_unread("the kind {}, with the splitting rule {}".format(*named)))


def _unread(cause: str) -> Finding:
    message, fix = "the file's tokenizer cannot be rebuilt", "Name the original model with --base."
    return Finding("tokenizer-unread", "warning", message, found=cause, fix=fix)


def _description(content: GgufFile) -> Json:
    """Tools show the type that most weights of the layers have."""
    import gguf

    sizes: Counter[str] = Counter()
    for name, tensor in content.tensors.items():
        sizes[content.encodings.get(name, tensor.dtype)] += tensor.nbytes * name.startswith("blk.")
    most = max(sizes, key=sizes.__getitem__, default="F32")
    return {
        gguf.Keys.General.QUANTIZATION_VERSION: np.uint32(_QUANTIZATION_VERSION),
        gguf.Keys.General.FILE_TYPE: np.uint32(gguf.LlamaFileType[_FILE_TYPES.get(most, f"MOSTLY_{most}")]),
    }


def _is_widened(weight: Weight) -> bool:
    return weight.scheme.zero == "int" and block_type(weight.scheme) == "Q5_0"


def _widened(weight: Weight) -> Finding:
    message = "4-bit codes with zero points are written as Q5_0, which holds them exactly in 5.5 bits"
    fix = "--scheme q4_1 takes 5 bits, and rounds each group's offset."
    return Finding("codes-widened", "info", message, tensor=weight.name, fix=fix)


ADAPTER = Gguf()

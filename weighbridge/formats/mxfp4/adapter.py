"""Reading and writing gpt-oss: stacks of MXFP4 experts, `[experts, out, in / 32, 16]`, and the rest dense."""

from collections.abc import Callable
from dataclasses import replace

from weighbridge.families.experts import expert_layout
from weighbridge.formats.adapter import Adapter, Output, ReadOptions, Site, Target, extras_objection
from weighbridge.formats.common.experts import dense_stacks, expert_module, split_blocks
from weighbridge.formats.common.reading import Module, Reader
from weighbridge.formats.common.settings import KnownKeys, find_quantization
from weighbridge.formats.common.skip_lists import SkipList
from weighbridge.formats.common.stacked_codes import unstack_parameters
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import RefusedError, UnsupportedError
from weighbridge.ir.scheme import FP4, Scheme
from weighbridge.ir.stack import Stack
from weighbridge.ir.tensor import Tensor
from weighbridge.ir.weight import Codes, Packing, Weight
from weighbridge.kernels.codes import as_stream
from weighbridge.storage.source import Source

_GROUP, _GROUP_BYTES = 32, 16
_SCHEME = Scheme(FP4, 1, _GROUP, "F8_E8M0")
# OpenAI's repositories hold the model a second time, in its own layout. These describe that copy.
_ORIGINAL_CONFIGS = ("original/config.json", "original/dtypes.json")
_ALWAYS_DENSE = ("model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head")


class Mxfp4(Adapter):
    name = "mxfp4"
    summary = "gpt-oss as OpenAI publishes it: MXFP4 experts, for transformers, vLLM and SGLang"
    methods = ("mxfp4", "gpt_oss_mxfp4")
    known_keys = KnownKeys("modules_to_not_convert dequantize")
    model_types = ("gpt_oss",)
    holds_only_experts = True
    sharing = "fused"
    sharing_required = True
    default_scheme = "mxfp4a16"
    # The format has no setting for activations: each runtime chooses by the GPU.
    scheme_aliases = (("mxfp4", "mxfp4a16"),)

    def detect(self, source: Source, method: str | None) -> bool:
        if method is None and any(name.endswith(".mlp1_weight.blocks") for name in source.tensors):
            raise UnsupportedError(
                f"{source.origin.label}: gpt-oss in OpenAI's own MXFP4 layout (mlp1_weight.blocks) is not "
                "supported. Use the files for transformers, which lie one folder above `original`."
            )
        return method in self.methods

    def read(self, source: Source, options: ReadOptions) -> Checkpoint:
        settings = find_quantization(source.config, source.config_file)
        assert settings is not None
        if objection := self.model_objection(source.config):
            raise UnsupportedError(f"{source.config_file}: {objection}")
        skipped = SkipList(settings.names("modules_to_not_convert"), source.config_file)
        reader = Reader(source, self.name, _ORIGINAL_CONFIGS)
        unstack_parameters(reader, "blocks")
        reader.read_modules(lambda parts: "blocks" in parts, _read_weight)
        checkpoint = reader.finish()
        fix = f"Rewrite the config with `weighbridge convert SRC DST --to {self.name}`."
        for bank in dict.fromkeys(f"{block}.experts" for block in reader.stacks):
            if skipped.covers(bank):
                message = "the experts are quantized, but the config tells loaders to skip them"
                reader.note("quantized-layer-ignored", "error", message, bank, fix)
        for dense in dense_stacks(checkpoint):
            if not skipped.covers(f"{dense.block}.experts"):
                message = "the config calls these experts quantized, but they are stored dense"
                reader.note("dense-layer-not-ignored", "error", message, dense.tensor_name, fix)
        return checkpoint

    def objection(self, scheme: Scheme, site: Site) -> str | None:
        if extra := extras_objection(self.name, scheme):
            return extra
        if not site.expert:
            return "mxfp4 quantizes only the routed experts"
        if scheme.element != FP4 or not scheme.is_microscaled or scheme.global_scale or scheme.zero:
            return "mxfp4 holds E2M1 codes with a power-of-two scale for each 32 columns"
        if site.columns % _GROUP:
            return f"groups of {_GROUP} do not divide the {site.columns} columns"
        return None

    def write(self, checkpoint: Checkpoint, target: Target) -> Output:
        tensors, weights = dict(checkpoint.tensors), dict(checkpoint.weights)
        for block, count in split_blocks(checkpoint).items():
            for stack in expert_layout(checkpoint.config).saved:
                tensors |= _stacked(block, count, replace(stack, transposed=False), weights, tensors)
        if weights:
            raise RefusedError(f"{min(weights)}: mxfp4 has no place for this matrix of an expert")
        dense = dict.fromkeys(f"{stack.block}.experts" for stack in dense_stacks(checkpoint))
        section = {"modules_to_not_convert": [*_ALWAYS_DENSE, *dense], "quant_method": self.name}
        return Output(tensors, checkpoint.config | {"quantization_config": section})


def _read_weight(module: Module) -> Weight:
    blocks = module.take("blocks", ("U8",))
    if len(blocks.shape) != 3 or blocks.shape[2] != _GROUP_BYTES:
        message = "each expert needs rows of groups of 16 bytes"
        raise module.fault("tensor-shape", "blocks", message, blocks, found=list(blocks.shape))
    rows, groups = blocks.shape[:2]
    scales = module.take("scales", ("U8", "F8_E8M0"), (rows, groups)).view("F8_E8M0")
    shape = (rows, groups * _GROUP)
    codes = Codes(blocks.reshape(rows, groups * _GROUP_BYTES), Packing.STREAM, FP4.bits, *shape)
    return Weight(module.name, shape, _SCHEME, codes, scales)


def _stacked(
    block: str, count: int, stack: Stack, weights: dict[str, Weight], tensors: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Takes the stack's members out of `weights`, and their biases out of `tensors`."""
    name = f"{block}.{stack.name}"

    def join(take: Callable[[str], Tensor | None], part: str) -> Tensor:
        experts, first = [], None
        for expert in range(count):
            experts.append(list[Tensor]())
            for module in (expert_module(block, expert, member) for member in stack.members):
                tensor = take(module)
                first = first or tensor
                if tensor is None or first is None or tensor.describe() != first.describe():
                    raise RefusedError(
                        f"{module}: mxfp4 stacks a layer's experts, and this one's {part} is missing, "
                        "dense or unlike the others'"
                    )
                experts[-1].append(tensor)
        return stack.join(experts)

    def codes(module: str) -> Tensor | None:
        weight = weights.get(module)
        return None if weight is None else as_stream(weight.codes, "U8", weight.codes.stream_bytes)

    blocks = join(codes, "weight")
    stacked = {
        f"{name}_blocks": blocks.reshape(*blocks.shape[:2], blocks.shape[2] // _GROUP_BYTES, _GROUP_BYTES),
        f"{name}_scales": join(lambda module: weights.pop(module).scales.view("U8"), "scale"),
    }
    if f"{expert_module(block, 0, stack.members[0])}.bias" in tensors:
        stacked[f"{block}.{stack.bias}"] = join(lambda module: tensors.pop(f"{module}.bias", None), "bias")
    return stacked


ADAPTER = Mxfp4()

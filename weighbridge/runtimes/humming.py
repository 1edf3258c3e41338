"""The Humming library's own loader, `HummingLayer.from_safetensors`, which loads one Linear at a time."""

from collections.abc import Iterator
from typing import ClassVar

from weighbridge.ir.findings import Finding
from weighbridge.runtimes.common import humming_format, weights
from weighbridge.runtimes.common.ignore_lists import ignore_list
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.problems import Effect, Problem, limit
from weighbridge.runtimes.runtime import Runtime, Support
from weighbridge.runtimes.stored import Stored, Use


def _rows(use: Use, deployment: Deployment) -> Iterator[Problem]:
    if use.rows % 8:
        yield limit("Humming needs a multiple of 8 rows", found=use.rows)


def _rotation(use: Use, deployment: Deployment) -> Iterator[Problem]:
    if use.scheme.input_transform:
        message = (
            "HummingLayer.forward rotates its input only if given hadamard_block_size; the servers pass it"
        )
        yield Problem(Effect.CAVEAT, Finding("transform-ignored-by-loader", "warning", message))


def _model_dtype(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    if stored.checkpoint.dtype == "F16" and not stored.source.config.get("torch_dtype"):
        message = "the config has no torch_dtype, so this float16 model is taken for bfloat16"
        yield humming_format.misread_config(stored, message, Effect.UNAPPLIED)


class Humming(Runtime):
    name = "humming"
    release = "humming-kernels 0.1.21"
    builds_models = False
    common = Support((weights.whole_groups,), (weights.no_activation_order,))
    formats: ClassVar = {
        "humming": Support(
            (humming_format.kernel_limits, _rotation),
            (
                humming_format.no_short_group_size,
                humming_format.no_stacked_experts,
                _model_dtype,
                ignore_list({"substring"}, reads_dtypes=True),
            ),
            is_own=True,
        ),
        "compressed-tensors": Support((_rows, weights.no_transforms), (weights.no_padded_packing,)),
        "gptq": Support((_rows,)),
        "awq": Support((_rows,)),
        "modelopt": Support((_rows,)),
    }

    def serve_command(self, path: str, deployment: Deployment) -> list[str]:
        """Humming is a library of kernels, and vLLM is the server that can be told to use them."""
        return ["vllm", "serve", path, "--quantization", "humming"]


RUNTIME = Humming()

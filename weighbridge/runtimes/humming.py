"""The Humming library's own loader, `HummingLayer.from_safetensors`, which loads one Linear at a time."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from weighbridge.formats.compressed_tensors.config import parse_config
from weighbridge.ir.findings import Finding
from weighbridge.ir.scheme import FP4, WHOLE
from weighbridge.runtimes.common import humming_format, weights
from weighbridge.runtimes.common.builders import group_fits
from weighbridge.runtimes.common.ignore_lists import ignore_list
from weighbridge.runtimes.common.parallel import check_parallel
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.problems import Effect, Problem, limit
from weighbridge.runtimes.runtime import Runtime, Support
from weighbridge.runtimes.stored import Stored, Use
from weighbridge.runtimes.vllm import RUNTIME as VLLM
from weighbridge.runtimes.vllm import other_formats

_AS_HUMMING = "Convert it with --to humming, which keeps the codes where it can."
_IGNORED = ignore_list({"substring"}, reads_dtypes=True)


def _rows(use: Use, deployment: Deployment) -> Iterator[Problem]:
    if use.rows % 8:
        yield limit("Humming needs a multiple of 8 rows", found=use.rows)


def _rotation(use: Use, deployment: Deployment) -> Iterator[Problem]:
    if use.scheme.input_transform:
        message = (
            "HummingLayer.forward rotates its input only if given hadamard_block_size; the servers pass it"
        )
        yield Problem(Effect.CAVEAT, Finding("transform-ignored-by-loader", "warning", message))


def _in_server(use: Use, deployment: Deployment) -> Iterator[Problem]:
    """The library loads single layers, and the serving command starts vLLM."""
    for problem in (*humming_format.server_limits(use, deployment), *other_formats.humming(use, deployment)):
        message = f"the library runs this layer, but in vLLM {problem.finding.message}"
        yield Problem(Effect.CAVEAT, replace(problem.finding, message=message))


def _grouped(use: Use, deployment: Deployment) -> Iterator[Problem]:
    if use.scheme.cell_columns == WHOLE:
        yield limit("the loader takes a group size of -1 for a size", _AS_HUMMING, found=use.scheme)


def _compressed_tensors(use: Use, deployment: Deployment) -> Iterator[Problem]:
    scheme, inputs = use.scheme, use.scheme.activations
    if scheme.is_microscaled and scheme.element != FP4:
        yield limit("of the microscaled schemes, the loader reads only MXFP4", _AS_HUMMING, found=scheme)
    elif inputs and not inputs.symmetric:
        yield limit("the loader refuses asymmetric activations", found=scheme)
    elif scheme.granularity == "block" and (use.rows % scheme.cell_rows or use.columns % scheme.cell_columns):
        yield limit("the loader has no room for the scales of partial blocks", found=scheme)
    elif scheme.zero and scheme.cell_rows != 1:
        yield limit("the loader has zero points only with group or channel scales", found=scheme)
    if use.is_embedding:
        yield limit("the loader reads only Linears")


def _linear_group(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    """The loader reads every layer by the first group that targets `Linear`, and ignores all others."""
    assert stored.settings is not None
    config = parse_config(stored.settings, stored.family)
    fits = group_fits(group) if (group := config.groups.get("Linear")) else None
    for use, modules in stored.uses.items():
        if not (fits and fits(use.scheme)):
            message = "the loader knows only the config group that targets Linear, and this layer has another"
            yield limit(message, _AS_HUMMING).at(modules)


def _modelopt(use: Use, deployment: Deployment) -> Iterator[Problem]:
    scheme = use.scheme
    if scheme.input_transform or not (scheme.is_microscaled or (scheme.is_nvfp4 and scheme.activations)):
        yield limit(
            "of ModelOpt's algorithms, the loader reads only NVFP4 and MXFP8", _AS_HUMMING, found=scheme
        )


def _modelopt_settings(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    algorithm = stored.settings and stored.settings.values.get("quant_algo")
    if algorithm in (None, "MIXED_PRECISION"):
        yield limit("the loader needs one quant_algo for the whole model, in config.json", _AS_HUMMING)
    tensors = stored.source.tensors.items()
    if scalars := [name for name, tensor in tensors if name.endswith(".weight_scale_2") and not tensor.shape]:
        message = "the loader wants a global scale of shape [1], and ModelOpt's have no axis"
        yield limit(message, _AS_HUMMING).at(scalars)


def _model_dtype(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    if stored.checkpoint.dtype == "F16" and not stored.source.config.get("torch_dtype"):
        message = "the config has no torch_dtype, so this float16 model is taken for bfloat16"
        yield humming_format.misread_config(stored, message, Effect.UNAPPLIED)


class Humming(Runtime):
    name = "humming"
    release = "humming-kernels 0.1.21"
    builds_models = False
    cuts_layers = True
    common = Support((weights.whole_groups,), (weights.no_activation_order, check_parallel))
    formats: ClassVar = {
        "humming": Support(
            (humming_format.kernel_limits, _rotation, _in_server),
            (
                humming_format.no_short_group_size,
                humming_format.no_stacked_experts,
                _model_dtype,
                _IGNORED,
            ),
            is_own=True,
        ),
        "compressed-tensors": Support(
            (_rows, _compressed_tensors, weights.no_transforms),
            (_linear_group, weights.no_padded_packing, _IGNORED),
        ),
        "gptq": Support((_rows, _grouped)),
        "awq": Support((_rows, _grouped), (_IGNORED,)),
        "modelopt": Support((_rows, _modelopt), (_modelopt_settings, _IGNORED)),
    }

    def serve_command(self, path: str, deployment: Deployment) -> list[str]:
        """Humming is a library of kernels, and vLLM is the server that can be told to use them."""
        return [*VLLM.serve_command(path, deployment), "--quantization", "humming"]


RUNTIME = Humming()

"""vLLM."""

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import ClassVar

from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.runtimes.common import (
    config_groups,
    deepseek,
    files,
    fp8_format,
    fused,
    humming_format,
    spelling,
    weights,
)
from weighbridge.runtimes.common.parallel import check_parallel
from weighbridge.runtimes.common.servers import class_list, server
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.engines.interface import DryLoad, Request, Scores
from weighbridge.runtimes.problems import Effect, Problem
from weighbridge.runtimes.runtime import Runtime, Support
from weighbridge.runtimes.stored import Stored
from weighbridge.runtimes.vllm import (
    auto_round,
    compressed_tensors,
    engine,
    fp8,
    lookups,
    model_settings,
    modelopt,
    models,
    other_formats,
)
from weighbridge.runtimes.vllm.lookups import look_up


def _prefers_consolidated(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    return files.shadowing(
        n for n in files.other_files(stored) if fnmatchcase(n, "consolidated*.safetensors")
    )


class Vllm(Runtime):
    name = "vllm"
    release = "vLLM 0.35.0"
    cuts_layers = True
    common = Support(
        (models.quantizable, models.shared_mixer, other_formats.mxfp4_kernels, weights.whole_groups),
        (
            models.model_class,
            models.unrecorded_class,
            models.own_head,
            model_settings.needed_settings,
            class_list,
            model_settings.class_name,
            model_settings.activation,
            model_settings.rope_parameters,
            model_settings.routing,
            deepseek.routers,
            _prefers_consolidated,
            files.loads_every_file,
            spelling.whole_sizes,
            spelling.method_name(str.lower, Effect.REJECTED),
            weights.no_activation_order,
            weights.no_stray_tensors,
            partial(check_parallel, as_cut=models.as_cut),
        ),
    )
    formats: ClassVar = {
        "compressed-tensors": Support(
            (compressed_tensors.methods, compressed_tensors.transforms),
            (
                compressed_tensors.settings,
                config_groups.known_keys,
                config_groups.format_labels,
                weights.no_padded_packing,
                weights.packed_zero_points,
                fused.one_global_scale,
                look_up(lookups.compressed_tensors),
            ),
            is_own=True,
        ),
        "modelopt": Support(
            (modelopt.limits,),
            (
                modelopt.settings,
                modelopt.algorithm_in_config,
                modelopt.block_scales,
                modelopt.stacks,
                fused.one_global_scale,
                look_up(modelopt.layers),
            ),
            is_own=True,
        ),
        "humming": Support(
            (humming_format.kernel_limits, humming_format.server_limits, other_formats.humming),
            (
                humming_format.no_short_group_size,
                humming_format.no_stacked_experts,
                look_up(lookups.humming, reads_dtypes=True),
            ),
            is_own=True,
        ),
        "awq": Support(
            (other_formats.awq,),
            (files.settings_in_config, other_formats.needed_keys, look_up(lookups.awq)),
            is_own=True,
        ),
        "gptq": Support(
            (other_formats.gptq,),
            (
                files.settings_in_config,
                other_formats.needed_keys,
                other_formats.gptq_settings,
                look_up(lookups.gptq),
            ),
            is_own=True,
        ),
        "auto-round": Support(rules=(auto_round.settings, look_up(auto_round.layers, reads_dtypes=True))),
        "fp8": Support(
            (fp8_format.server_limits,),
            (fp8_format.server_settings, fp8.names, fp8.fp4_experts, fp8.layers),
            is_own=True,
        ),
        "mxfp4": Support(rules=(fp8_format.all_experts_in_mxfp4,), is_own=True),
        "dense": Support(),
    }

    def looked_up_names(self, model: Checkpoint) -> Mapping[str, Iterable[str]]:
        return lookups.looked_up_names(model)

    def dry_load(self, stored: Stored) -> DryLoad | None:
        return server(self.name).try_config(stored, self.release) if stored.format in self.formats else None

    def serve_command(self, path: str, deployment: Deployment) -> list[str]:
        size = deployment.tensor_parallel
        return ["vllm", "serve", path, *(["--tensor-parallel-size", str(size)] if size > 1 else [])]

    def score(self, request: Request) -> Scores:
        return engine.score(request)


RUNTIME = Vllm()

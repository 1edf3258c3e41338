"""vLLM."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import ClassVar

from weighbridge.runtimes.common import config_groups, files, fused, humming_format, weights
from weighbridge.runtimes.common.ignore_lists import dense_banks_listed, ignore_list
from weighbridge.runtimes.common.parallel import check_parallel
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.engines.interface import Request, Scores
from weighbridge.runtimes.problems import Problem
from weighbridge.runtimes.runtime import Runtime, Support
from weighbridge.runtimes.stored import Stored
from weighbridge.runtimes.vllm import engine, schemes


def _prefers_consolidated(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    return files.shadowing(
        n for n in files.other_files(stored) if fnmatchcase(n, "consolidated*.safetensors")
    )


class Vllm(Runtime):
    name = "vllm"
    release = "vLLM 0.35.0"
    cuts_layers = True
    common = Support(
        (weights.whole_groups,),
        (
            _prefers_consolidated,
            files.loads_every_file,
            weights.no_activation_order,
            fused.one_scheme,
            check_parallel,
        ),
    )
    formats: ClassVar = {
        "compressed-tensors": Support(
            (schemes.compressed_tensors,),
            (
                config_groups.known_keys,
                config_groups.disjoint_targets,
                config_groups.weight_only_packed,
                schemes.kv_cache,
                weights.no_padded_packing,
                weights.packed_zero_points,
                fused.one_global_scale,
                ignore_list({"regex"}),
                dense_banks_listed,
            ),
            is_own=True,
        ),
        "modelopt": Support(
            (schemes.modelopt,),
            (fused.one_global_scale, ignore_list({"substring", "glob"}), dense_banks_listed),
            is_own=True,
        ),
        "humming": Support(
            (humming_format.kernel_limits, humming_format.server_limits, schemes.humming),
            (
                humming_format.no_short_group_size,
                humming_format.no_stacked_experts,
                ignore_list({"substring", "regex"}, reads_dtypes=True),
            ),
            is_own=True,
        ),
        "awq": Support(
            (schemes.marlin_groups,),
            (schemes.needed_keys, ignore_list({"substring"}), dense_banks_listed),
            is_own=True,
        ),
        "gptq": Support(
            (schemes.gptq, schemes.marlin_groups), (schemes.needed_keys, schemes.gptq_settings), is_own=True
        ),
        "dense": Support(),
    }

    def serve_command(self, path: str, deployment: Deployment) -> list[str]:
        size = deployment.tensor_parallel
        return ["vllm", "serve", path, *(["--tensor-parallel-size", str(size)] if size > 1 else [])]

    def score(self, request: Request) -> Scores:
        return engine.score(request)


RUNTIME = Vllm()

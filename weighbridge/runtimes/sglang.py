"""SGLang."""

from collections.abc import Iterator
from typing import ClassVar

from weighbridge.runtimes.common import config_groups, files, fused, humming_format, weights
from weighbridge.runtimes.common.ignore_lists import dense_banks_listed, ignore_list
from weighbridge.runtimes.common.parallel import check_parallel
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.problems import Effect, Problem, limit
from weighbridge.runtimes.runtime import Runtime, Support
from weighbridge.runtimes.stored import Stored, Use


def _compressed_tensors(use: Use, deployment: Deployment) -> Iterator[Problem]:
    scheme = use.scheme
    is_weight_only_int = scheme.element.kind == "int" and scheme.activations is None
    if is_weight_only_int and (scheme.cell_rows != 1 or scheme.element.bits not in (4, 8)):
        yield limit("weight-only integers must have 4 or 8 bits, by group or by channel", found=scheme)


def _humming_groups(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    values = stored.settings.values if stored.settings else {}
    if values.get("config_groups") and values.get("dynamic"):
        message = "config_groups takes the place of the top level, so the `dynamic` rules are lost"
        yield humming_format.misread_config(stored, message, Effect.REJECTED)


class SGLang(Runtime):
    name = "sglang"
    release = "SGLang 1.0.1"
    cuts_layers = True
    common = Support((weights.whole_groups,), (files.loads_every_file, fused.one_scheme, check_parallel))
    formats: ClassVar = {
        "compressed-tensors": Support(
            (_compressed_tensors, weights.no_transforms),
            (
                config_groups.known_keys,
                config_groups.disjoint_targets,
                config_groups.weight_only_packed,
                weights.packed_zero_points,
                fused.one_global_scale,
                ignore_list({"regex", "suffix"}),
                dense_banks_listed,
            ),
        ),
        "modelopt": Support(
            rules=(fused.one_global_scale, ignore_list({"glob", "segment"}), dense_banks_listed)
        ),
        "humming": Support(
            (humming_format.kernel_limits, humming_format.server_limits),
            (
                _humming_groups,
                humming_format.no_short_group_size,
                humming_format.no_stacked_experts,
                ignore_list({"substring", "regex"}, reads_dtypes=True),
            ),
        ),
        "awq": Support(rules=(ignore_list({"substring"}), dense_banks_listed)),
        "gptq": Support(),
        "dense": Support(),
    }

    def serve_command(self, path: str, deployment: Deployment) -> list[str]:
        size = deployment.tensor_parallel
        words = ["python", "-m", "sglang.launch_server", "--model-path", path]
        return [*words, "--tp-size", str(size)] if size > 1 else words


RUNTIME = SGLang()

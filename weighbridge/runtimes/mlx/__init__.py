"""mlx-lm, which runs models on Apple silicon, and slowly on any CPU."""

from typing import ClassVar

from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.engines.interface import Request, Scores
from weighbridge.runtimes.engines.process import ask_worker
from weighbridge.runtimes.mlx import rules, worker
from weighbridge.runtimes.runtime import Runtime, Support


class Mlx(Runtime):
    name = "mlx"
    release = "mlx-lm 0.32.2"
    common = Support(
        rules=(rules.model_settings, rules.layer_kinds, rules.tensors_have_places, rules.weight_files)
    )
    heeds_gpu = False
    formats: ClassVar = {
        "mlx": Support(rules=(rules.quantization_key, rules.stacked_codes, rules.one_dtype), is_own=True),
        "dense": Support(rules=(rules.experts_apart,)),
    }

    def serve_command(self, path: str, deployment: Deployment) -> list[str]:
        return ["mlx_lm.server", "--model", path]

    def score(self, request: Request) -> Scores:
        return Scores.of(ask_worker("mlx_lm", worker.__file__, request))


RUNTIME = Mlx()

"""How transformers is run for real: in a process of its own, or in this one."""

from collections.abc import Mapping
from typing import Any

from weighbridge.inference.architecture import model_class, model_config, without_code
from weighbridge.ir.checkpoint import Json
from weighbridge.runtimes.engines.interface import Request, Scores
from weighbridge.runtimes.engines.process import ask_worker, worker_request
from weighbridge.runtimes.stored import Stored
from weighbridge.runtimes.transformers import worker
from weighbridge.runtimes.transformers.findings import key_findings
from weighbridge.runtimes.transformers.fp8 import needs_gpu

# The library through which transformers loads each format.
LIBRARIES = {
    "dense": "transformers",
    "compressed-tensors": "compressed_tensors",
    "gptq": "gptqmodel",
    "awq": "gptqmodel",
    "fp-quant": "fp_quant",
    "auto-round": "auto_round",
    "bitsandbytes": "bitsandbytes",
    "fp8": "transformers",
    "mxfp4": "transformers",
}


def score(request: Request) -> Scores:
    # The process is offline. Some forms of FP8 load rightly only through the kernel, if that is in the cache.
    config = config_to_load(request.stored, ("mxfp4",) if needs_gpu(request.stored) else ("mxfp4", "fp8"))
    return _scores(ask_worker("transformers", worker.__file__, request, _settings(request, config)))


def score_here(request: Request) -> Scores:
    """Saves starting a process, and has no time limit. It raises whatever the libraries do."""
    answer: dict[str, Any] = {}
    config = config_to_load(request.stored)
    with worker.silenced():
        worker.score(worker_request("transformers", request) | _settings(request, config), answer)
    return _scores(answer)


def config_to_load(stored: Stored, dequantized: tuple[str, ...] = ("mxfp4", "fp8")) -> Json:
    """Unless it is told to dequantize these formats, transformers runs kernels that it takes from the Hub."""
    config = stored.source.config
    if stored.format not in dequantized or stored.settings is None:
        return config
    return config | {"quantization_config": {**stored.settings.values, "dequantize": True}}


def _settings(request: Request, config: Json) -> dict[str, Any]:
    source = request.stored.source
    label = source.origin.label
    architecture = model_class(model_config(source.config, label), label)
    return {"architecture": architecture.__name__, "config": without_code(config)}


def _scores(answer: Mapping[str, Any]) -> Scores:
    return Scores.of(answer, list(key_findings(answer["keys"])))

"""How vLLM is started for the serve check."""

from weighbridge.runtimes.engines.interface import Request, Scores
from weighbridge.runtimes.engines.process import ask_worker
from weighbridge.runtimes.vllm import worker

VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_DO_NOT_TRACK": "1",
    # Otherwise it finds its own address by routing to an outside one, and listens there.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    # The engine's errors then reach the worker as they are.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


def score(request: Request) -> Scores:
    return Scores.of(ask_worker("vllm", worker.__file__, request, variables=VARIABLES))

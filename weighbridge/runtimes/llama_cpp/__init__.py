"""llama.cpp, which runs GGUF files."""

from typing import ClassVar

from weighbridge.ir.scheme import Activations, integer
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.engines.interface import Request, Scores
from weighbridge.runtimes.llama_cpp import engine, rules
from weighbridge.runtimes.runtime import Runtime, Support
from weighbridge.runtimes.stored import Stored
from weighbridge.storage.containers.gguf import TENSOR_TYPES


class LlamaCpp(Runtime):
    name = "llama.cpp"
    release = "llama.cpp b9222"
    heeds_gpu = False
    formats: ClassVar = {
        "gguf": Support(
            (rules.own_activations,),
            (
                rules.key_types,
                rules.float32_vectors,
                rules.both_kinds_of_attention,
                rules.head_size,
                rules.global_scales,
                rules.rounded_yarn,
                rules.tokenizer,
            ),
            is_own=True,
        )
    }

    def serve_command(self, path: str, deployment: Deployment) -> list[str]:
        return ["llama-server", "--model", path]

    def hub_command(self, repository: str, file: str | None, deployment: Deployment) -> list[str]:
        return ["llama-server", "--hf-repo", repository, *(["--hf-file", file] if file else [])]

    def score(self, request: Request) -> Scores:
        return engine.score(request)

    def own_vocabulary_size(self, stored: Stored) -> int:
        return len(rules.metadata_of(stored).get("tokenizer.ggml.tokens", ()))

    def input_rounding(self, stored: Stored) -> Activations:
        """The inputs of a quantized matrix go to 8 bits, in blocks like those of its type."""
        sizes = [TENSOR_TYPES[name].block_weights for name in stored.source.encodings.values()]
        return Activations(integer(8), "group", 256 if 256 in sizes else 32, peak=127.0)


RUNTIME = LlamaCpp()

"""Loads a checkpoint in transformers, and scores tokens with it.

This runs in the runtime's own Python, so it imports nothing of ours.
"""

import contextlib
import io
import warnings
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any


def score(request: dict[str, Any], answer: dict[str, Any]) -> None:
    """Fills `answer` step by step, so that a failure leaves what was learnt before it."""
    import torch
    import transformers

    on_gpu = request["use_gpu"] and torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    answer |= {
        "version": transformers.__version__,
        "device": torch.cuda.get_device_name() if on_gpu else "cpu",
    }
    architecture = getattr(transformers, request["architecture"])
    model, keys = architecture.from_pretrained(
        request["path"],
        config=architecture.config_class.from_dict(request["config"]),
        dtype="auto",
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        local_files_only=True,
        use_kernels=False,
        device_map=device if on_gpu and find_spec("accelerate") else None,
    )
    answer["keys"] = {kind: sorted(names) for kind, names in keys.items() if kind.endswith("_keys")}
    layers = (
        module for module in model.modules() if isinstance(module, torch.nn.Linear) or _is_packed(module)
    )
    answer["kernels"] = sorted(set(map(_kernel, layers)))
    answer["tokens"], answer["logprobs"] = [], []
    for window in request["windows"]:
        tokens = torch.tensor([window], device=device)
        with torch.no_grad():
            logprobs = logits_of(model.to(device), tokens)[0, :-1].float().log_softmax(-1)
        likeliest = logprobs.topk(min(request["top"], logprobs.shape[-1])).indices
        chosen = torch.cat([tokens[0, 1:, None], likeliest], dim=1)
        answer["tokens"] += chosen.tolist()
        answer["logprobs"] += logprobs.gather(1, chosen).tolist()


def logits_of(model: Any, tokens: Any) -> Any:
    decoder = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    return model(input_ids=tokens, use_cache=False, **decoder).logits


def _is_packed(module: Any) -> bool:
    return hasattr(module, "qweight")


def _kernel(module: Any) -> str:
    name, storage = (
        type(module).__name__,
        getattr(getattr(module, "quantization_scheme", None), "format", None),
    )
    return f"{name}/{getattr(storage, 'value', storage)}" if storage else name


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """The libraries' own load reports and progress bars: what they say comes back as findings."""
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with (
            _compressed_tensors_silenced(),
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


@contextlib.contextmanager
def _compressed_tensors_silenced() -> Iterator[None]:
    """Its logger keeps the standard error that it was imported with."""
    with contextlib.ExitStack() as stack:
        if find_spec("compressed_tensors"):
            import compressed_tensors
            from loguru import logger

            logger.disable(compressed_tensors.__name__)
            stack.callback(logger.enable, compressed_tensors.__name__)
        yield

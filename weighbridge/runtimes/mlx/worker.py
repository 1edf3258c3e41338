"""Loads a folder with mlx-lm, and scores tokens with it.

This runs in mlx-lm's own Python, so it imports nothing of ours.
"""

from pathlib import Path
from typing import Any


def score(request: dict[str, Any], answer: dict[str, Any]) -> None:
    """Fills `answer` step by step, so that a failure leaves what was learnt before it."""
    import mlx.core as mx
    import mlx_lm
    from mlx_lm.utils import load_model

    if not request["use_gpu"]:
        mx.set_default_device(mx.cpu)
    is_on_cpu = mx.default_device() == mx.cpu
    answer |= {"version": mlx_lm.__version__, "device": "cpu" if is_on_cpu else "gpu"}
    if is_on_cpu:
        mx.disable_compile()  # it would start a C++ compiler
    model, _ = load_model(Path(request["path"]))
    if is_on_cpu:
        # The CPU's kernels add up in the model's dtype, which no GPU's do.
        model.set_dtype(mx.float32)
    layers = (module for _, module in model.named_modules() if hasattr(module, "group_size"))
    answer["kernels"] = sorted({f"{type(m).__name__}/{m.mode}-{m.bits}-g{m.group_size}" for m in layers})
    answer["tokens"], answer["logprobs"] = [], []
    for window in request["windows"]:
        logits = model(mx.array(window)[None])[0, :-1].astype(mx.float32)
        logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
        likeliest = mx.argsort(-logprobs, axis=-1)[:, : request["top"]]
        tokens = mx.concatenate([mx.array(window[1:], likeliest.dtype)[:, None], likeliest], axis=1)
        answer["tokens"] += tokens.tolist()
        answer["logprobs"] += mx.take_along_axis(logprobs, tokens, axis=1).tolist()

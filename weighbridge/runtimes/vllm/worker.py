"""Starts vLLM's engine, and scores tokens with it.

This runs in vLLM's own Python, so it imports nothing of ours.
"""

from typing import Any

_MEMORY_SHARE = 0.9
# Where a quantization method keeps the kernel that it chose.
_KERNEL_HOLDERS = ("kernel", "_linear", "experts_cls")


def score(request: dict[str, Any], answer: dict[str, Any]) -> None:
    """Fills `answer` step by step, so that a failure leaves what was learnt before it."""
    import torch
    import vllm

    answer |= {"version": vllm.__version__, "device": "cpu"}
    windows, top, memory = request["windows"], request["top"], {}
    if torch.cuda.is_available():
        answer["device"] = torch.cuda.get_device_name()
        # vLLM's default is a share of the whole GPU, and it stops if another process holds some of that.
        free, total = torch.cuda.mem_get_info()
        memory["gpu_memory_utilization"] = _MEMORY_SHARE * free / total
    engine = vllm.LLM(
        model=request["path"],
        trust_remote_code=False,
        skip_tokenizer_init=not request["has_tokenizer"],
        tensor_parallel_size=request["tensor_parallel"],
        max_model_len=max(map(len, windows)) + 1,
        max_num_seqs=1,
        max_logprobs=top,
        enable_prefix_caching=False,
        enforce_eager=True,
        **memory,
    )
    answer["kernels"] = engine.apply_model(_kernels)[0]
    sampling = vllm.SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=top, detokenize=False)
    results = engine.generate([{"prompt_token_ids": window} for window in windows], sampling, use_tqdm=False)
    answer["tokens"], answer["logprobs"] = [], []
    for window, result in zip(windows, results, strict=True):
        for following, scored in zip(window[1:], list(result.prompt_logprobs)[1:], strict=True):
            likeliest = sorted(scored, key=lambda token: -scored[token].logprob)[:top]
            answer["tokens"].append([following, *likeliest])
            answer["logprobs"].append([scored[token].logprob for token in (following, *likeliest)])


def _kernels(model: Any) -> list[str]:
    """Each layer's method and kernel, and each attention layer's backend and cache type."""
    found = set()
    for module in model.modules():
        if hasattr(module, "impl") and hasattr(module, "kv_cache_dtype"):
            found.add(f"{type(module.impl).__name__}/kv-cache-{module.kv_cache_dtype}")
        elif (method := getattr(module, "quant_method", None)) is not None:
            scheme = getattr(module, "scheme", None)
            parts = [method, scheme]
            for holder in filter(None, (method, scheme)):
                parts += [value for name, value in vars(holder).items() if name.endswith(_KERNEL_HOLDERS)]
            kinds = (part if isinstance(part, type) else type(part) for part in parts)
            found.add(
                "/".join(dict.fromkeys(kind.__name__ for kind in kinds if kind.__module__ != "builtins"))
            )
    return sorted(found)

"""Which architectures a sweep takes. `WEIGHBRIDGE_SWEEP=all` takes every one."""

import os
import zlib

IS_WHOLE = os.environ.get("WEIGHBRIDGE_SWEEP") == "all"
# One for each way in which a model's tensors have been misjudged.
_ALWAYS = """llama gpt2 falcon mamba mixtral deepseek_v3 deepseek_v4 qwen3_next qwen3_vl_moe gemma4_text
    gpt_oss llama4_text granitemoe llava lfm3_vl zaya"""
_ONE_IN = 10


def sampled(model_types):
    """Chosen by name, so that a new architecture in transformers leaves the choice of the others as it is."""
    return [
        name
        for name in model_types
        if IS_WHOLE or name in _ALWAYS.split() or zlib.crc32(name.encode()) % _ONE_IN == 0
    ]

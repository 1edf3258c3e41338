"""Continuing a prompt."""

from typing import Any

import torch

from weighbridge.inference.tokenizer import context_length
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import WeighbridgeError


def encode_prompt(tokenizer: Any, prompt: str, chat: bool | None) -> list[int]:
    """With `chat`, the prompt is a user's message. None: that, if the tokenizer has a chat template."""
    if not prompt:
        raise WeighbridgeError("the prompt is empty")
    if chat and not tokenizer.chat_template:
        raise WeighbridgeError("--chat needs a chat template, and this tokenizer has none")
    if chat is False or not tokenizer.chat_template:
        encoded = tokenizer(prompt, verbose=False)
    else:
        messages = [{"role": "user", "content": prompt}]
        encoded = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)
    tokens: list[int] = encoded["input_ids"]
    if not tokens:
        raise WeighbridgeError("the prompt has no tokens")
    return tokens


def room_after(checkpoint: Checkpoint, prompt: list[int], wanted: int) -> int:
    """How many of the wanted new tokens fit into the model's context."""
    context = context_length(checkpoint, len(prompt) + wanted)
    if context <= len(prompt):
        raise WeighbridgeError(
            f"the prompt has {len(prompt):,} tokens, and the model's context holds {context:,}"
        )
    return context - len(prompt)


def continue_prompt(
    model: Any, tokenizer: Any, prompt: list[int], count: int, temperature: float, seed: int
) -> str:
    """The new text. A temperature of zero always takes the likeliest token."""
    tokens = torch.tensor([prompt], device=model.device)
    settings = model.generation_config
    settings.max_length = settings.max_new_tokens = None
    if settings.pad_token_id is None:
        settings.pad_token_id = tokenizer.eos_token_id
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    torch.manual_seed(seed)
    output = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, **sampling)
    start = 0 if model.config.is_encoder_decoder else len(prompt)
    return str(tokenizer.decode(output[0, start:], skip_special_tokens=True))

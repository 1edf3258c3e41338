"""`weighbridge generate`."""

import sys
import warnings
from typing import Annotated

from typer import Option

from weighbridge.cli.options import Base, BaseBiases, CheckpointPath, Dtype
from weighbridge.cli.output import say

EXAMPLES = """\b
Examples:
  weighbridge generate ./model-w4 --prompt "What is the capital of France?"
  weighbridge generate ./state.pt --base ./model --no-chat --prompt "Once upon a time" """


def command(
    path: CheckpointPath,
    prompt: Annotated[str, Option(metavar="TEXT", help="What to answer, or to continue.")],
    max_new_tokens: Annotated[int, Option(min=1, metavar="N", help="Stop after this many tokens.")] = 64,
    chat: Annotated[
        bool | None, Option(help="Send the prompt as a user's message. Default: if there is a chat template.")
    ] = None,
    temperature: Annotated[float, Option(min=0, metavar="T", help="0 takes the likeliest token.")] = 0.0,
    seed: Annotated[int, Option(min=0, max=2**63, metavar="N", help="For sampling.")] = 0,
    device: Annotated[
        str | None, Option(metavar="NAME", help="cpu, cuda or cuda:N. Default: the GPU if there is one.")
    ] = None,
    dtype: Dtype = None,
    sidecar_cache: Annotated[
        bool, Option(help="Use the quantized KV cache that a TurboQuant sidecar asks for.")
    ] = True,
    base: Base = None,
    base_biases: BaseBiases = True,
) -> None:
    """Generate text from any checkpoint, straight from its packed weights."""
    from weighbridge.formats.opening import open_checkpoint

    checkpoint = open_checkpoint(path, base=base, base_biases=base_biases)

    from weighbridge.inference.generation import continue_prompt, encode_prompt, room_after
    from weighbridge.inference.loading import load_model
    from weighbridge.inference.tokenizer import load_tokenizer

    tokenizer = load_tokenizer(checkpoint)
    tokens = encode_prompt(tokenizer, prompt, chat)
    count = room_after(checkpoint, tokens, max_new_tokens)
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        model = load_model(checkpoint, device=device, dtype=dtype, sidecar_cache=sidecar_cache)
    for warning in caught:
        say(f"warning: {warning.message}", sys.stderr)
    for line in continue_prompt(model, tokenizer, tokens, count, temperature, seed).split("\n"):
        say(line.expandtabs(4))

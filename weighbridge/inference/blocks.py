"""A model run block by block, with the weights of one block in memory.

Each batch of tokens goes through the model's own forward, on a thread that pauses at every block. So masks,
positions and whatever else an architecture passes between its blocks are transformers' own. Only one thread
runs at a time, and the blocks themselves run on the caller's.
"""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from queue import SimpleQueue
from typing import Any, Self

import torch
from torch import nn

from weighbridge.execution.progress import progress
from weighbridge.inference.assembly import Assembly
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.dtypes import ceil_div
from weighbridge.ir.findings import UnsupportedError, WeighbridgeError

_MOST_BATCHES = 1024


@dataclass(frozen=True)
class _Call:
    stage: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


class _Abandoned(BaseException):
    """Unwinds a paused forward."""


class _Forward(threading.Thread):
    """One batch on its way through the model. It is paused at `call`, or else has its `logits`."""

    def __init__(self, model: Any, tokens: torch.Tensor) -> None:
        super().__init__(daemon=True)
        self._model, self._tokens = model, tokens
        self._outputs: SimpleQueue[Any] = SimpleQueue()
        self._events: SimpleQueue[Any] = SimpleQueue()
        self.call: _Call | None = None
        self.logits: torch.Tensor | None = None

    def run(self) -> None:
        try:
            # Otherwise each paused thread would keep a pool of compute threads of its own.
            torch.get_num_threads()
            torch.set_num_threads(1)
            with torch.no_grad():
                self._events.put(self._model(input_ids=self._tokens, use_cache=False).logits)
        except BaseException as error:
            self._events.put(error)

    def pause(self, call: _Call) -> Any:
        self._events.put(call)
        output = self._outputs.get()
        if output is _Abandoned:
            raise _Abandoned
        return output

    def resume(self, output: Any) -> None:
        self._outputs.put(output)
        self.wait()

    def wait(self) -> None:
        event, self.call = self._events.get(), None
        if isinstance(event, BaseException):
            raise event
        if isinstance(event, _Call):
            self.call = event
        else:
            self.logits = event

    def abandon(self) -> None:
        self._outputs.put(_Abandoned)
        self.join()


class BlockRunner:
    """Use it as a context manager, and go through `blocks()` or `logits()`, or one after the other.

    `windows` are one-dimensional tensors of token ids. They keep their order.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        windows: Sequence[torch.Tensor],
        *,
        dtype: torch.dtype = torch.float32,
        device: torch.device,
        batch_tokens: int = 1024,
    ) -> None:
        self.assembly = Assembly(checkpoint, dtype, device)
        model, self._label = self.assembly.model, checkpoint.origin.label
        if model.config.is_encoder_decoder:
            raise UnsupportedError(f"{self._label}: only decoder-only models can be run block by block")
        vocabulary = model.get_input_embeddings().num_embeddings
        if (highest := max(int(window.max()) for window in windows)) >= vocabulary:
            raise WeighbridgeError(
                f"{self._label}: the text has token {highest}, but the model has only {vocabulary} tokens. "
                "The tokenizer is another model's."
            )
        self.batches = _stack(windows, batch_tokens)
        self.block_names = list(_find_blocks(model))
        tables = [
            name
            for name, module in model.named_modules()
            if isinstance(module, nn.Embedding) or module is model.get_output_embeddings()
        ]
        inside = tuple(f"{block}." for block in self.block_names)
        self._stages = [*self.block_names, *(name for name in tables if not name.startswith(inside))]
        self._head = next(
            (n for n in tables if model.get_submodule(n) is model.get_output_embeddings()), None
        )
        self._forwards: list[_Forward] = []
        self._loaded: str | None = None
        self._passage: Iterator[Any] = iter(())

    def __enter__(self) -> Self:
        self.assembly.fill(without=self._stages)
        for stage in self._stages:
            self.assembly.model.get_submodule(stage).forward = partial(_pause, stage)
        threads = torch.get_num_threads()
        try:
            for batch in self.batches:
                forward = _Forward(self.assembly.model, batch.to(self.assembly.device))
                forward.start()
                self._forwards.append(forward)
                forward.wait()
        except BaseException:
            self.__exit__()
            raise
        finally:
            torch.set_num_threads(threads)
        return self

    def __exit__(self, *error: object) -> None:
        for forward in self._forwards:
            forward.abandon()
        self._forwards.clear()
        self._load(None)

    def blocks(self) -> Iterator[str]:
        """The name of each block, while it is loaded. The next one gets its outputs as it then is."""
        with progress(self._label, len(self.block_names), "block") as count:
            while (call := self._forwards[0].call) is not None and call.stage != self._head:
                stage = call.stage
                del call
                self._load(stage)
                self._passage = self._pass_through(stage)
                if stage in self.block_names:
                    yield stage
                    count(1)
                for _ in self._passage:
                    pass

    def advance(self) -> Iterator[torch.Tensor]:
        """Send the batches through the loaded block, and give its hidden states for each."""
        return map(_hidden_states, self._passage)

    def rehearse(self, batch: int) -> torch.Tensor:
        """The loaded block's hidden states for one batch, which stays where it is."""
        call = self._forwards[batch].call
        assert call is not None and self._loaded is not None
        # A block may add to its input in place.
        arguments = (*(value.clone() for value in call.arguments[:1]), *call.arguments[1:])
        return _hidden_states(self._run(_Call(call.stage, arguments, call.keywords), self._loaded))

    def logits(self) -> Iterator[torch.Tensor]:
        """`[windows, tokens, vocabulary]` for each of `batches`."""
        for _ in self.blocks():
            pass
        for forward in self._forwards:
            while forward.call is not None:
                self._load(forward.call.stage)
                forward.resume(self._run(forward.call, forward.call.stage))
            assert forward.logits is not None
            yield forward.logits
            forward.logits = None

    def _pass_through(self, stage: str) -> Iterator[Any]:
        for forward in self._forwards:
            output = self._run(forward.call, stage)
            forward.resume(output)
            yield output

    def _load(self, stage: str | None) -> None:
        if stage != self._loaded:
            if self._loaded is not None:
                self.assembly.empty(self._loaded)
            self._loaded = stage
            if stage is not None:
                self.assembly.fill(stage)

    def _run(self, call: _Call | None, stage: str) -> Any:
        if call is None or call.stage != stage:
            raise UnsupportedError(f"{self._label}: the order of the model's blocks depends on its input")
        module = self.assembly.model.get_submodule(stage)
        with torch.no_grad():
            return type(module).forward(module, *call.arguments, **call.keywords)


def _hidden_states(output: torch.Tensor | Sequence[torch.Tensor]) -> torch.Tensor:
    return output if isinstance(output, torch.Tensor) else output[0]


def _pause(stage: str, *arguments: Any, **keywords: Any) -> Any:
    thread = threading.current_thread()
    if not isinstance(thread, _Forward):
        raise UnsupportedError(
            f"{stage} is called from another block, so the model cannot be run block by block"
        )
    return thread.pause(_Call(stage, arguments, keywords))


def _find_blocks(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The entries of the outermost module lists. Those of a vision tower are never called, so never read."""
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield prefix + name
        else:
            yield from _find_blocks(child, f"{prefix}{name}.")


def _stack(windows: Sequence[torch.Tensor], batch_tokens: int) -> list[torch.Tensor]:
    """Neighbours of one length share a batch, so nothing is padded."""
    batches: list[torch.Tensor] = []
    for length, alike in groupby(windows, len):
        rows = max(batch_tokens // length, ceil_div(len(windows), _MOST_BATCHES))
        batches += torch.stack(list(alike)).split(rows)
    return batches

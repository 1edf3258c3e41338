"""Where each module's output goes, seen by running transformers' model without weights."""

import json
import threading
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import activations

from weighbridge.families import Family, family_of
from weighbridge.inference.architecture import build_config, build_model
from weighbridge.runtimes.transformers.worker import silenced

# Stands among a module's readers where its output meets a sum or a curve, which no factor passes.
ELSEWHERE = "the residual stream, or another sum or curve"

_SUMS_AND_CURVES = {"add", "radd", "iadd", "sub", "rsub", "gelu", "silu", "sigmoid", "tanh", "softmax"}
_TOKENS = 4
_ONE_AT_A_TIME = threading.Lock()


def readers_in(config: str) -> dict[str, set[str]]:
    """By module, those that a factor in its output would reach, all under their `Family.key`.

    It is empty for a model that transformers cannot build, or cannot run without values.
    """
    with _ONE_AT_A_TIME:
        return _traced(config)


@lru_cache(maxsize=1)
def _traced(config: str) -> dict[str, set[str]]:
    trace = _Trace()
    try:
        with silenced(), torch.no_grad():
            model = build_model(build_config(config)).eval()
            trace.watch(model, family_of(json.loads(config)))
            ids = torch.zeros((1, _TOKENS), dtype=torch.long, device="meta")
            with trace:
                model(
                    input_ids=ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})
                )
    except Exception:  # each model fails in its own way, and what ran until then is half an answer
        return {}
    return trace.readers


class _Trace(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.readers: dict[str, set[str]] = {}
        # By a tensor's id. The tensor is kept, so that no other gets that id.
        self._sources: dict[int, tuple[torch.Tensor, set[str]]] = {}
        self._depth = 0

    def watch(self, model: Any, family: Family) -> None:
        for name, module in model.named_modules():
            # Some curves are written as products. Only ReLU lets a factor through.
            if type(module).__module__ == activations.__name__:
                module.forward = torch.tanh
            own = list(module.parameters(recurse=False))
            if own and len(own) == len(list(module.parameters())):
                is_bank = name.endswith(".experts")
                # Which experts run depends on values.
                forward = _same_shape if is_bank else module.forward
                module.forward = partial(self._run, family.key(f"{name}.weight"), forward)

    def _run(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        for source in self._sources_of((args, kwargs)):
            self.readers[source].add(name)
        self._depth += 1
        result = forward(*args, **kwargs)
        self._depth -= 1
        self.readers.setdefault(name, set())
        self._mark(result, {name})
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.__bool__, torch.Tensor.item) and args[0].is_meta:
            return False
        name = getattr(func, "__name__", "").strip("_")
        result = func(*args, **(kwargs or {}))
        if self._depth or name.endswith("_like") or name.startswith("new_"):
            return result
        sources = self._sources_of(args[0] if name in ("to", "type_as") else (args, kwargs))
        if name in _SUMS_AND_CURVES:
            for source in sources:
                self.readers[source].add(ELSEWHERE)
            sources = set()
        self._mark(result, sources)
        return result

    def _sources_of(self, value: Any) -> set[str]:
        return {name for each in _tensors(value) for name in self._sources.get(id(each), (each, set()))[1]}

    def _mark(self, value: Any, sources: set[str]) -> None:
        for tensor in _tensors(value):
            self._sources[id(tensor)] = tensor, sources


def _same_shape(inputs: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.empty_like(inputs)


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors(each)

"""Holds a runtime's logprobs against those that the weights stand for, within their own 16-bit noise.

The model runs twice on its stored weights, in float32 and in 16 bits. The distance between those two runs is
what rounding alone does to this model on these tokens, and the limit is a multiple of it.
"""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from weighbridge.families import Role, family_of
from weighbridge.inference.blocks import BlockRunner
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.dtypes import Array
from weighbridge.ir.findings import Finding, WeighbridgeError
from weighbridge.ir.scheme import Activations
from weighbridge.kernels.activations import ActivationQuantizer
from weighbridge.runtimes.engines.interface import Scores

NOISE_MULTIPLE = 2.5
# What float32 itself loses in a logprob. It matters only if the 16-bit run happens to be exact.
_LEAST_NOISE = 1e-5
# Models rule tokens out with various huge logits, which all mean the same.
_LOWEST_LOGPROB = -1000.0


@dataclass(frozen=True)
class Agreement:
    """A distance is the RMS difference of the logprobs at one position."""

    # Over the positions: the median, and the 90th percentile.
    distance: float
    distance_p90: float
    # The same for the 16-bit run, with its 99th percentile. One flipped router makes a maximum useless.
    noise: float
    noise_p99: float
    # The distance of a model that ignores the text.
    signal: float
    kl: float
    top1_agreement: float
    tokens: int
    # A flip that the 16-bit run did not have can move any minority of the positions.
    has_routers: bool

    @property
    def limit(self) -> float:
        return NOISE_MULTIPLE * max(self.noise, _LEAST_NOISE)

    @property
    def limit_p90(self) -> float:
        return math.inf if self.has_routers else NOISE_MULTIPLE * max(self.noise_p99, _LEAST_NOISE)

    @property
    def excess(self) -> tuple[str, str] | None:
        """The limit that is broken and the figure that breaks it, in words. NaN breaks any limit."""
        for name, value, limit in (
            ("a median distance of", self.distance, self.limit),
            ("a 90th percentile of", self.distance_p90, self.limit_p90),
        ):
            if not value <= limit:
                return f"{name} at most {limit:.3g}", f"{value:.3g}"
        return None

    def figures(self) -> dict[str, float]:
        figures = {name: float(value) for name, value in vars(self).items() if name != "has_routers"}
        return figures | {"limit": self.limit} | ({} if self.has_routers else {"limit_p90": self.limit_p90})


class Reference:
    """Making one shows that the model can be built and filled. `compare` runs it, once."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        windows: Sequence[torch.Tensor],
        device: torch.device,
        rounding: Activations | None = None,
    ) -> None:
        """`rounding` is what the runtime does to activations of its own accord. It counts as noise."""
        self._label = checkpoint.origin.label
        family = family_of(checkpoint.config)
        modules = (*checkpoint.weights, *(name.removesuffix(".weight") for name in checkpoint.tensors))
        self._has_routers = any(family.role(module) in (Role.ROUTER, Role.EXPERT) for module in modules)
        # Servers run a float32 model in bfloat16.
        short = torch.float16 if checkpoint.dtype == "F16" else torch.bfloat16
        self._exact, self._noisy = (
            BlockRunner(
                _with_activations(checkpoint, own) if rounding else checkpoint,
                windows,
                dtype=dtype,
                device=device,
            )
            for dtype, own in ((torch.float32, None), (short, rounding))
        )
        if checkpoint.kv_cache and checkpoint.kv_cache.scheme:
            _round_keys_and_values(self._noisy.assembly.model, checkpoint.kv_cache.scheme)

    @property
    def notes(self) -> list[Finding]:
        return self._exact.assembly.notes

    def compare(self, scores: Scores) -> Agreement:
        wanted, average, best = _run(self._exact, scores.tokens)
        noisy, _, _ = _run(self._noisy, scores.tokens)
        if np.isnan(wanted).any() or np.isnan(noisy).any():
            raise NotFiniteError(f"{self._label}: the stored weights give logits that are not finite")
        found = np.maximum(scores.logprobs, _LOWEST_LOGPROB)
        distances, noises = _distances(found, wanted), _distances(noisy, wanted)
        return Agreement(
            distance=float(np.median(distances)),
            distance_p90=float(np.percentile(distances, 90)),
            noise=float(np.median(noises)),
            noise_p99=float(np.percentile(noises, 99)),
            signal=float(np.median(_distances(average, wanted))),
            kl=_kl(wanted[:, 1:], found[:, 1:]),
            top1_agreement=float(np.mean(scores.tokens[:, 1] == best)),
            tokens=len(distances),
            has_routers=self._has_routers,
        )


class NotFiniteError(WeighbridgeError):
    """There is nothing to compare a runtime with."""


def _with_activations(checkpoint: Checkpoint, activations: Activations | None) -> Checkpoint:
    weights = {
        module: replace(weight, scheme=replace(weight.scheme, activations=activations), input_scale=None)
        for module, weight in checkpoint.weights.items()
    }
    return replace(checkpoint, weights=weights)


def _run(runner: BlockRunner, tokens: Array) -> tuple[Array, Array, Array]:
    """The logprobs of `tokens`, their averages over all positions, and the likeliest token at each."""
    chosen = torch.from_numpy(tokens).to(runner.assembly.device)
    rows, best, start = [], [], 0
    total: torch.Tensor | float = 0.0
    with runner:
        for window in (window for batch in runner.logits() for window in batch):
            logprobs = window[:-1].float().log_softmax(-1).clamp_(min=_LOWEST_LOGPROB)
            # A server may pad the vocabulary, and must never pick from the padding.
            own = chosen[start : start + len(logprobs)]
            outside = own >= logprobs.shape[-1]
            rows.append(logprobs.gather(1, own.masked_fill(outside, 0)).masked_fill(outside, _LOWEST_LOGPROB))
            best.append(logprobs.argmax(-1))
            total, start = total + logprobs.sum(0), start + len(logprobs)
    means = torch.as_tensor(total) / start
    average = means[chosen.clamp(max=len(means) - 1)]
    return torch.cat(rows).double().cpu().numpy(), average.cpu().numpy(), torch.cat(best).cpu().numpy()


def _distances(found: Array, wanted: Array) -> Array:
    return np.asarray(np.sqrt(np.mean((found - wanted) ** 2, axis=1)))


def _kl(wanted: Array, found: Array) -> float:
    """In nats a token, with all tokens that were not scored taken as one."""
    masses = [np.exp(logprobs) for logprobs in (wanted, found)]
    p, q = (np.column_stack([mass, 1 - mass.sum(1)]).clip(min=1e-7) for mass in masses)
    return float(np.maximum((p * np.log(p / q)).sum(1), 0).mean())


def _round_keys_and_values(model: Any, scheme: Activations) -> None:
    """A quantized KV cache is noise too. Scales are fitted, so that wrong stored ones widen no limit."""
    cache = _RoundingCache(Activations(scheme.element, "token"))
    takers = [
        module
        for module in model.modules()
        if "past_key_values" in inspect.signature(module.forward).parameters
    ]
    for module in takers:
        if not any(inner in takers for inner in list(module.modules())[1:]):
            module.register_forward_pre_hook(partial(_with_cache, cache), with_kwargs=True)


@dataclass(frozen=True)
class _RoundingCache:
    scheme: Activations

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> list[torch.Tensor]:
        return [
            ActivationQuantizer(self.scheme, None, part.shape[-1], "the KV cache")(part).to(part.dtype)
            for part in (keys, values)
        ]


def _with_cache(cache: _RoundingCache, module: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    return arguments, keywords | {"past_key_values": cache} if "past_key_values" in keywords else keywords

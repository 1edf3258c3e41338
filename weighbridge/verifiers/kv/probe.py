"""Measuring the codec on each attention layer's real keys and values, in one dense pass."""

import copy
from collections import defaultdict
from collections.abc import MutableMapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

from weighbridge.inference.kv_cache import PackedLayer, TurboQuantCache
from weighbridge.kernels.kv import reference
from weighbridge.kernels.kv.codec import MseCodec

# The plain reference is slow, so it sees only about this many vectors of each layer and window.
_REFERENCE_VECTORS = 256


@dataclass
class Measures:
    """Of one layer: sums over all windows."""

    module: str
    scheme: str = ""
    bits: int = 0
    backend: str = ""
    wrong_records: int = 0
    compared_records: int = 0
    # The largest relative errors of the kernels against the reference.
    kernel_errors: list[float] = field(default_factory=list)
    # Each figure's numerator and denominator.
    sums: dict[str, Any] = field(default_factory=lambda: defaultdict(lambda: np.zeros(2)))

    def figures(self) -> dict[str, float]:
        means = {name: float(total / max(weight, 1e-300)) for name, (total, weight) in self.sums.items()}
        if "relative_error" in means:
            means["relative_error"] **= 0.5
        return means | {"kernel_error": float(np.max(self.kernel_errors))}


class Probe(DynamicCache):  # type: ignore[misc]
    """A cache under which the model runs exactly, and each attention module once more on decoded states.

    Every layer therefore gets the input that it would get with a dense cache.
    """

    def __init__(
        self, model: Any, packed: TurboQuantCache, measures: dict[int, Measures], triton: bool | None
    ) -> None:
        super().__init__(config=model.config)
        self._model, self._packed, self._measures, self._triton = model, packed, measures, triton
        self._decoded: dict[int, tuple[Tensor, Tensor]] = {}
        self._is_repeating = False

    def run(self, tokens: Tensor, keyword: str, keep: int) -> Tensor:
        """The logits of the last `keep` tokens."""
        hooks = [
            module.register_forward_hook(partial(self._repeat, name), with_kwargs=True)
            for name, module in self._model.named_modules()
            if isinstance(getattr(module, "layer_idx", None), int)
        ]
        try:
            output = self._model(tokens, use_cache=True, logits_to_keep=keep, **{keyword: self})
        finally:
            for hook in hooks:
                hook.remove()
        logits: Tensor = output.logits[:, -keep:]
        return logits

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_repeating:
            return self._decoded.pop(layer_idx)
        layer = self._packed.layers[layer_idx]
        if isinstance(layer, PackedLayer):
            measures = self._measures.setdefault(layer_idx, Measures(f"layer {layer_idx}"))
            layer.update(key_states, value_states)
            keys, values = (stream.codec for stream in layer.streams)
            self._decoded[layer_idx] = (
                self._round_trip(keys, key_states, "key", measures),
                self._round_trip(values, value_states, "value", measures),
            )
            widths = [codec.quantizer.bits if isinstance(codec, MseCodec) else 0 for codec in (keys, values)]
            measures.bits = widths[0]
            measures.scheme = f"k{widths[0]}v{widths[1] or 8 * value_states.element_size()}"
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    def _repeat(
        self, name: str, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        """The innermost module that was handed the cache is the attention, and its hook fires first."""
        if module.layer_idx not in self._decoded or not any(
            each is self for each in (*args, *kwargs.values())
        ):
            return
        # Some models pass keys on to later layers through a dictionary, which must keep the exact ones.
        own = {
            key: copy.copy(each) if isinstance(each, MutableMapping) else each for key, each in kwargs.items()
        }
        self._is_repeating = True
        try:
            repeated = module.forward(*args, **own)
        finally:
            self._is_repeating = False
        exact, lossy = (
            (each[0] if isinstance(each, tuple) else each).double() for each in (output, repeated)
        )
        measures = self._measures[module.layer_idx]
        measures.module = name
        measures.sums["relative_error"] += (
            float((lossy - exact).square().sum()),
            float(exact.square().sum()),
        )

    def _round_trip(self, chosen: object, states: Tensor, role: str, measures: Measures) -> Tensor:
        if not isinstance(chosen, MseCodec):
            return states
        codec = MseCodec(chosen.quantizer, self._triton)
        records = codec.encode(states)
        decoded = codec.decode(records)
        squared_norms = states.float().square().sum(-1)
        # The bounds are for unit vectors. A zero vector has no direction, and decodes to itself.
        shares = ((decoded - states).square().sum(-1) / squared_norms)[squared_norms != 0]
        measures.sums[f"{role}_distortion"] += (float(shares.sum()), shares.numel())
        measures.backend = codec.kernels(states.device).name
        _compare_with_reference(codec, states, records, decoded, measures)
        return decoded.to(states.dtype)


def _compare_with_reference(
    codec: MseCodec, states: Tensor, records: Tensor, decoded: Tensor, measures: Measures
) -> None:
    def sample(tensor: Tensor) -> Tensor:
        rows = tensor.reshape(-1, tensor.shape[-1])
        return rows[:: max(len(rows) // _REFERENCE_VECTORS, 1)]

    vectors, stored = sample(states).double().cpu().numpy(), sample(records).cpu().numpy()
    measures.wrong_records += reference.count_wrong_records(codec.quantizer, vectors, stored)
    measures.compared_records += len(stored)
    expected = reference.decode(codec.quantizer, stored)
    queries = np.random.default_rng(0).standard_normal((4, codec.dim))
    scores = codec.scores(
        torch.from_numpy(queries).float().to(states.device)[None, None], sample(records)[None, None]
    )
    for found, wanted in ((sample(decoded), expected), (scores[0, 0], queries @ expected.T)):
        misses = np.linalg.norm(found.cpu().numpy() - wanted, axis=1)
        measures.kernel_errors.append(
            float((misses / np.maximum(np.linalg.norm(wanted, axis=1), 1e-30)).max())
        )

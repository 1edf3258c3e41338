"""A transformers cache that stores keys and values as packed TurboQuant records."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from weighbridge.formats.opening import open_checkpoint
from weighbridge.formats.registry import Location
from weighbridge.formats.turboquant.geometry import read_geometry
from weighbridge.formats.turboquant.json_schemas import FUSED, TURBOKV, TURBOQUANT_KINDS
from weighbridge.formats.turboquant.sidecar import Sidecar, find_recipe, read_sidecar
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import CheckpointError, UnsupportedError, WeighbridgeError, damaged
from weighbridge.kernels.kv.codec import Codec, OutlierRule, check_mode, make_codec
from weighbridge.kernels.kv.quantizer import check_bits, check_dim
from weighbridge.storage.paths import local_path

_BOUNDARY_LAYERS = 2


class Stream:
    """The keys, or the values, of one layer. Without `choose_codec` they stay dense."""

    def __init__(self, choose_codec: Callable[[Tensor], Codec] | None) -> None:
        self._choose_codec = choose_codec
        self.codec: Codec | None = None
        # Exact copies of the newest tokens, which attention sees in place of their records.
        self.recent: Tensor | None = None

    def pack(self, states: Tensor) -> Tensor:
        if self._choose_codec is None:
            return states
        self.codec = self.codec or self._choose_codec(states)
        return self.codec.encode(states)

    def unpack(self, stored: Tensor, new: Tensor, residual_length: int) -> Tensor:
        """`stored` already ends with the records of `new`."""
        if self.codec is None:
            return stored
        is_prompt = stored.shape[-2] == new.shape[-2]
        exact = new if self.recent is None else torch.cat([self.recent, new], -2)
        self.recent = exact.detach().clone() if exact.shape[-2] < residual_length and not is_prompt else None
        if is_prompt:
            return new
        states = self.codec.decode(stored, new.dtype)
        count = min(exact.shape[-2], states.shape[-2])
        states[..., states.shape[-2] - count :, :] = exact[..., exact.shape[-2] - count :, :]
        return states

    def reset(self) -> None:
        self.codec = self.recent = None


class PackedLayer(DynamicLayer):  # type: ignore[misc]
    """`keys` and `values` are uint8 `[batch, heads, tokens, record bytes]`, which the parent manages."""

    keys: Any
    values: Any
    supports_early_init = False

    def __init__(self, keys: Stream, values: Stream, residual_length: int, **parent_arguments: Any) -> None:
        super().__init__(**parent_arguments)
        self.streams, self.residual_length = (keys, values), residual_length

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        super().lazy_initialization(key_states, value_states)
        # Some versions give both the keys' dtype, which for keys alone is not the values'.
        self.values = value_states.new_empty(0)

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        keys, values = self.streams
        stored_keys, stored_values = super().update(
            keys.pack(key_states), values.pack(value_states), *args, **kwargs
        )
        return (
            keys.unpack(stored_keys, key_states, self.residual_length),
            values.unpack(stored_values, value_states, self.residual_length),
        )

    def reset(self) -> None:
        self.keys = self.values = None
        self.is_initialized = False
        super().reset()
        for stream in self.streams:
            stream.reset()

    def crop(self, tokens_to_remove: int) -> None:
        if not self.is_initialized:
            return
        before = self.get_seq_length()
        super().crop(tokens_to_remove)
        removed = before - self.get_seq_length()
        self._change_recent(lambda recent: recent[..., : max(recent.shape[-2] - removed, 0), :])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        super().reorder_cache(beam_idx)
        self._change_recent(lambda recent: recent.index_select(0, beam_idx.to(recent.device)))

    def batch_repeat_interleave(self, repeats: int) -> None:
        super().batch_repeat_interleave(repeats)
        self._change_recent(lambda recent: recent.repeat_interleave(repeats, 0))

    def batch_select_indices(self, indices: Tensor) -> None:
        super().batch_select_indices(indices)
        self._change_recent(lambda recent: recent[indices])

    def _change_recent(self, change: Callable[[Tensor], Tensor]) -> None:
        for stream in self.streams:
            if stream.recent is not None:
                stream.recent = change(stream.recent)


class PackedSlidingLayer(PackedLayer, DynamicSlidingWindowLayer):  # type: ignore[misc]
    """The same, over a sliding window."""


class TurboQuantCache(DynamicCache):  # type: ignore[misc]
    """A KV cache that encodes each token once, and keeps only its packed bytes.

    A call attends to its own tokens exactly, and to earlier ones as decoded. `mode` applies to keys: "mse"
    (least error), "paper" (unbiased scores) or "mixed" (outlier channels at 8 bits). `key_bits` and
    `value_bits` override `bits`. `library` ("fused-turboquant" or "turbokv") selects that library's
    rotation, tables and packing. Fewer than `residual_length` of the newest tokens are also kept exact.
    An outlier's RMS is over `outlier_threshold` (3) times the median; at most `max_outlier_share` (0.25) are.

        cache = TurboQuantCache(model.config, bits=4)
        tokens = model.generate(input_ids, cache=cache)  # in older transformers: past_key_values=cache
    """

    def __init__(
        self,
        config: Any,
        bits: int = 4,
        *,
        key_bits: int | None = None,
        value_bits: int | None = None,
        mode: Literal["mse", "paper", "mixed"] = "mse",
        compress_values: bool | Literal["boundary"] = True,
        skip_layers: Iterable[int] = (),
        residual_length: int = 0,
        seed: int = 42,
        library: str | None = None,
        outlier_threshold: float | None = None,
        max_outlier_share: float | None = None,
    ) -> None:
        key_bits, value_bits = (bits if own is None else own for own in (key_bits, value_bits))
        check_bits(key_bits, library)
        check_bits(value_bits, library)
        check_mode(mode, library)
        self.outlier_rule = OutlierRule.of(mode, outlier_threshold, max_outlier_share)
        if compress_values not in (True, False, "boundary"):
            raise WeighbridgeError(
                f"compress_values must be True, False or 'boundary', not {compress_values!r}"
            )
        if residual_length < 0 or (seed < 0 and library is None):
            raise WeighbridgeError("residual_length and seed must not be negative")
        if config.is_encoder_decoder:
            raise UnsupportedError("the TurboQuant cache is for decoder-only models")
        super().__init__(config=config)
        skipped, count = set(skip_layers), config.get_text_config(decoder=True).num_hidden_layers
        if outside := skipped - set(range(count)):
            raise WeighbridgeError(
                f"the model has the layers 0 to {count - 1}, so {sorted(outside)} cannot be skipped"
            )
        # A subclass holds more than keys and values, such as a recurrent state, and is left as it is.
        plain = [
            i
            for i, layer in enumerate(self.layers)
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)
        ]
        if not set(plain) - skipped:
            raise UnsupportedError("no layer is left whose keys and values the TurboQuant cache could pack")
        inner = plain[_BOUNDARY_LAYERS:-_BOUNDARY_LAYERS]
        for index in sorted(set(plain) - skipped):
            choose = partial(make_codec, seed=seed + index * (library == TURBOKV.name), library=library)
            packs_values = index in inner if compress_values == "boundary" else compress_values
            keys = Stream(partial(choose, bits=key_bits, mode=mode, outlier_rule=self.outlier_rule))
            values = Stream(partial(choose, bits=value_bits) if packs_values else None)
            if self.layers[index].is_sliding:
                window = self.layers[index].sliding_window
                self.layers[index] = PackedSlidingLayer(keys, values, residual_length, sliding_window=window)
            else:
                self.layers[index] = PackedLayer(keys, values, residual_length)

    @staticmethod
    def from_sidecar(config: Any, source: Location | Checkpoint) -> "TurboQuantCache":
        """The cache that a sidecar describes. `source` is that file, its folder, or a checkpoint."""
        path = None if isinstance(source, Checkpoint) else local_path(source)
        if path and (kinds := [kind for kind in TURBOQUANT_KINDS if kind.file == path.name.lower()]):
            return cache_maker(config, read_sidecar(kinds[0], path))()
        # A folder need not hold the weights.
        found = find_recipe({file.name: file for file in path.glob("*.json")}) if path else None
        if found is None:
            checkpoint = open_checkpoint(source)
            if (found := find_recipe(checkpoint.side_files)) is None:
                raise WeighbridgeError(f"{checkpoint.origin.label} has no {FUSED.file} or {TURBOKV.file}")
        return cache_maker(config, found[0])()

    @property
    def nbytes(self) -> int:
        """The memory that all layers' keys and values take, dense ones included."""
        return held_bytes(self)

    def scores(self, queries: Tensor, layer_idx: int, scale: float = 1.0) -> Tensor:
        """`scale * queries @ keys.T` for `[batch, heads, queries, dim]`, straight from a layer's records."""
        layer = self.layers[layer_idx]
        if not isinstance(layer, PackedLayer) or layer.streams[0].codec is None:
            raise WeighbridgeError(f"layer {layer_idx} holds no packed keys")
        return layer.streams[0].codec.scores(queries, layer.keys, scale)


def cache_keyword(model: Any) -> str:
    """The name under which this version of transformers takes a cache."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def held_bytes(cache: Any) -> int:
    held = [getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values")]
    held += [stream.recent for layer in cache.layers for stream in getattr(layer, "streams", ())]
    return sum(tensor.nbytes for tensor in held if isinstance(tensor, Tensor))


def cache_maker(config: Any, sidecar: Sidecar) -> Callable[[], TurboQuantCache]:
    """Raises CheckpointError now, and not at the first token, if the sidecar does not fit the model."""
    recipe = sidecar.recipe()
    section = config.get_text_config(decoder=True).to_dict()
    geometry = read_geometry(section, "config.json", head_dim=sidecar.head_dim_override)
    for finding in geometry.mismatches(sidecar):
        raise CheckpointError(finding)
    make_cache = partial(
        TurboQuantCache,
        config,
        recipe.bits,
        compress_values=recipe.compress_values,
        skip_layers=recipe.skip_layers,
        residual_length=recipe.residual_length,
        seed=recipe.seed,
        library=recipe.kind.name,
    )
    try:
        make_cache()
        if not geometry.is_latent:
            check_dim(geometry.head_dim, recipe.bits, recipe.kind.name)
    except WeighbridgeError as error:
        message = "the cache that the sidecar describes cannot be built for this model"
        fix = "Write the sidecar again or delete it. `generate --no-sidecar-cache` runs without it."
        raise damaged("sidecar-unusable", message, file=sidecar.file, found=error, fix=fix) from error
    return make_cache


def attach_sidecar_cache(model: Any, checkpoint: Checkpoint) -> bool:
    """Make `model.generate` use the cache of the checkpoint's sidecar, and say whether there is one.

    A cache or a `cache_implementation` that the caller passes to `generate` still wins.
    """
    found = find_recipe(checkpoint.side_files)
    if found is None:
        return False
    make_cache = cache_maker(model.config, found[0])
    # What generation_config.json asks for would look like the caller's choice.
    model.generation_config.cache_implementation = None
    model._prepare_cache_for_generation = partial(_prepare_cache, model, make_cache)
    return True


def _prepare_cache(
    model: Any,
    make_cache: Callable[[], TurboQuantCache],
    generation_config: Any,
    model_kwargs: dict[str, Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Let transformers decide whether a cache is wanted, and under which name; then replace its default."""
    given = {name for name, value in model_kwargs.items() if value is not None}
    result = type(model)._prepare_cache_for_generation(
        model, generation_config, model_kwargs, *args, **kwargs
    )
    if generation_config.cache_implementation is None and not generation_config.is_assistant:
        for name in model_kwargs.keys() - given:
            if type(model_kwargs[name]) is DynamicCache:
                model_kwargs[name] = make_cache()
    return result

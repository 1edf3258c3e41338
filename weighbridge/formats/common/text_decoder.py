"""Parts of a model as models of their own: a wrapper's text decoder, and all but an embedding's padding."""

from dataclasses import replace

from weighbridge.families import family_of
from weighbridge.formats.common.base_model import embedding_name
from weighbridge.ir.checkpoint import Checkpoint, Json, declared_dtype, text_config, with_dtype

_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")
_MOST_PADDING = 64


def decoder_config(config: Json) -> Json:
    text = text_config(config)
    if text is config:
        return config
    own = {key: config[key] for key in _TOKENS if config.get(key) is not None}
    own["architectures"] = [family_of(text).entry.architecture]
    own["tie_word_embeddings"] = bool(family_of(config).ties_head)
    dtype = declared_dtype(config)
    return with_dtype(text | own, dtype) if dtype else text | own


def text_decoder(model: Checkpoint) -> Checkpoint:
    """The towers' tensors are named in `left_out`."""
    if text_config(model.config) is model.config:
        return model
    family, left_out = family_of(model.config), dict(model.left_out)

    def renamed(name: str) -> str | None:
        if family.tower(name):
            left_out[name] = "only the text decoder is held"
            return None
        module, _, part = name.rpartition(".")
        if family.is_head(module):
            return f"lm_head.{part}"
        return f"model.{family.key(name)}{'.weight' * (part == 'weight')}"

    weights = {
        name.removesuffix(".weight"): replace(weight, name=name.removesuffix(".weight"))
        for module, weight in model.weights.items()
        if (name := renamed(f"{module}.weight"))
    }
    return replace(
        model,
        config=decoder_config(model.config),
        weights=weights,
        tensors={name: tensor for old, tensor in model.tensors.items() if (name := renamed(old))},
        derived=set(filter(None, map(renamed, model.derived))),
        left_out=left_out,
    )


def without_padding(model: Checkpoint, tokens: object) -> Checkpoint:
    """With a tied embedding cut to this many tokens, if only a few rows lie beyond them."""
    name = embedding_name(model) or ""
    embedding = model.tensors.get(name)
    if embedding is None or type(tokens) is not int or not family_of(model.config).ties_head:
        return model
    if not 0 < embedding.row_count - tokens <= _MOST_PADDING:
        return model
    return replace(
        model,
        config=model.config | {"vocab_size": tokens},
        tensors=model.tensors | {name: embedding.slice_rows(0, tokens)},
        left_out=model.left_out | {f"{name}[{tokens}:]": "the file's vocabulary ends before these rows"},
    )

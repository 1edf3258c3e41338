"""What the Hub should be told of a converted model, and what a copied card wrongly tells it."""

import re
from dataclasses import dataclass, replace

from weighbridge.cards.front_matter import Card
from weighbridge.formats.registry import ADAPTERS, is_always_quantized
from weighbridge.ir.checkpoint import Json
from weighbridge.runtimes.registry import all_runtimes

BEGIN, END = "<!-- weighbridge card: begin -->", "<!-- weighbridge card: end -->"
SECTION = re.compile(f"^{BEGIN}$.*?^{END}$\n?", re.DOTALL | re.MULTILINE)

_OUR_TAG, _RELATION = "weighbridge", "base_model_relation"
# Measured on the other model's files, or about its repository.
_OF_OTHER_FILES = ("model-index", "quantized_by", "new_version")
# Tags that say how the weights are stored, or that the Hub derives from base_model.
_STORAGE_TAG = re.compile(
    r"\d+-?bits?|u?int\d+|w\d+a\d+.*|(nv|mx|b|n)?fp?(4|8|16|32)|i?q\d_\w+|bnb|exl\d|hqq|quantized|imatrix"
    r"|onnx|transformers\.js|openvino|coreml|tf|jax|pytorch|safetensors|llama[-.]cpp|base_model:.*",
    re.IGNORECASE,
)
# An original's repository often has these tags, for a copy that lies beside its weights.
_ALSO_ON_ORIGINALS = {"dense", "gguf", "mlx"}
_WIDTH = re.compile(r"(?:int|(?:nv|mx)?fp|codebook)(\d)")


@dataclass(frozen=True)
class Release:
    """`schemes` are named as in reports, the most used first. None: they are not known."""

    format: str
    schemes: list[str] | None
    base_model: str | None

    @property
    def has_quantized_cache(self) -> bool:
        return self.format in ADAPTERS and ADAPTERS[self.format].writes_sidecar

    @property
    def is_quantized(self) -> bool:
        if self.has_quantized_cache:
            return True
        if self.schemes is not None:
            return bool(self.schemes)
        return is_always_quantized(self.format)

    @property
    def tags(self) -> list[str]:
        widths = [f"{match[1]}-bit" for name in self.schemes or () if (match := _WIDTH.match(name))]
        stored = [self.format] * (self.format in ADAPTERS and self.format != "dense")
        # On the Hub this tag names a scheme, and the format of that name holds MXFP4 too.
        if self.format == "nvfp4" and self.schemes and not any("nvfp4" in name for name in self.schemes):
            stored = []
        return [*stored, *widths[:1], *["quantized"] * self.is_quantized, _OUR_TAG]

    def is_read_by(self, library: object) -> bool:
        """Libraries that we know nothing of are taken at the card's word."""
        runtime = all_runtimes().get("llama.cpp" if library == "gguf" else str(library))
        return runtime is None or self.format in runtime.formats


def describing(card: Card, release: Release, is_copied: bool) -> Card:
    """The card with this release's metadata. `is_copied`: it was written for the release's source."""
    old = card.metadata
    base, relation = _ancestry(old, release, is_copied)
    tags = _listed(old.get("tags"))
    wrong = [tag for tag in tags if is_copied and _says_how_stored(tag) and tag not in release.tags]
    library = old.get("library_name") if release.is_read_by(old.get("library_name")) else None
    changes: Json = {
        "base_model": base,
        _RELATION: relation,
        "library_name": library or ("mlx" if release.format == "mlx" else None),
        "tags": [
            *(tag for tag in tags if tag not in wrong),
            *(tag for tag in release.tags if tag not in tags),
        ],
        **dict.fromkeys(_OF_OTHER_FILES if is_copied else ()),
    }
    replaced = {
        key: old[key]
        for key, value in changes.items()
        if key != "tags" and _listed(old.get(key)) not in ([], _listed(value))
    }
    return card.changed(changes, replaced | ({"tags": wrong} if wrong else {}))


def _ancestry(old: Json, release: Release, is_copied: bool) -> tuple[object, object]:
    """The base model, and the relation to it. An original's base is not that of its quantization."""
    known, base = release.base_model, old.get("base_model")
    if _is_of_a_quantization(old) and base:
        return (base if is_copied else known or base), "quantized"
    if release.is_quantized:
        base = known or (None if is_copied else base)
        return base, base and "quantized"
    return (known, None) if known else (base, old.get(_RELATION))


def _is_of_a_quantization(metadata: Json) -> bool:
    """Few authors state the relation, since the Hub infers it."""
    if _RELATION in metadata:
        return bool(metadata[_RELATION] == "quantized")
    tags = {str(tag).lower() for tag in _listed(metadata.get("tags"))}
    return "quantized_by" in metadata or not tags.isdisjoint(
        {"quantized", *ADAPTERS.keys() - _ALSO_ON_ORIGINALS}
    )


def is_mended(card: Card) -> bool:
    """Whether the metadata was written for a converted model, by us or by its author."""
    return _OUR_TAG in _listed(card.metadata.get("tags")) or _is_of_a_quantization(card.metadata)


def carried(card: Card, release: Release) -> Card | None:
    """A source's card, as it can stand beside the converted model. None: it says nothing wrong."""
    old = card.metadata
    bare = replace(card, body=SECTION.sub("", card.body))
    if not release.is_quantized:  # the same weights in other files have the same ancestry
        release = replace(release, base_model=None)
    new = describing(bare, release, is_copied=True)
    kept = all(each in _listed(new.metadata.get(key)) for key in old for each in _listed(old[key]))
    # Without a relation, the Hub lists a model as a fine-tune of its base.
    misleads = "base_model" in old and old.get(_RELATION) != new.metadata.get(_RELATION)
    return None if kept and not misleads and bare == card else new


def _says_how_stored(tag: object) -> bool:
    name = str(tag).lower()
    return (name in ADAPTERS and name != "dense") or _STORAGE_TAG.fullmatch(name) is not None


def _listed(value: object) -> list[object]:
    return [] if value is None else value if isinstance(value, list) else [value]

"""What the Hub should be told of a converted model, and what a copied card wrongly tells it."""

import re
from dataclasses import dataclass, replace

from weighbridge.cards.front_matter import Card
from weighbridge.formats.registry import ADAPTERS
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
_WIDTH = re.compile(r"(?:int|(?:nv|mx)?fp|codebook)(\d)")


@dataclass(frozen=True)
class Release:
    """`schemes` are named as in reports, the most used first. None: they are not known."""

    format: str
    schemes: list[str] | None
    base_model: str | None

    @property
    def is_quantized(self) -> bool:
        if self.schemes is not None:
            return bool(self.schemes)
        adapter = ADAPTERS.get(self.format)
        return adapter is not None and not (adapter.stores_dense_only or adapter.holds_unquantized)

    @property
    def tags(self) -> list[str]:
        widths = [f"{match[1]}-bit" for name in self.schemes or () if (match := _WIDTH.match(name))]
        stored = [self.format] * (self.format in ADAPTERS and self.format != "dense")
        return [*stored, *widths[:1], *["quantized"] * self.is_quantized, _OUR_TAG]

    def is_read_by(self, library: object) -> bool:
        """Libraries that we know nothing of are taken at the card's word."""
        runtime = all_runtimes().get("llama.cpp" if library == "gguf" else str(library))
        return runtime is None or self.format in runtime.formats


def describing(card: Card, release: Release, is_copied: bool) -> Card:
    """The card with this release's metadata. `is_copied`: it was written for the release's source."""
    old = card.metadata
    # A quantized model's card already names the original, which is the better base.
    is_of_quantized = old.get(_RELATION) == "quantized" and bool(old.get("base_model"))
    base = (
        old["base_model"] if is_of_quantized and (is_copied or not release.base_model) else release.base_model
    )
    if base is None and not is_copied:
        base = old.get("base_model")
    tags = _listed(old.get("tags"))
    wrong = [tag for tag in tags if is_copied and _says_how_stored(tag) and tag not in release.tags]
    library = old.get("library_name") if release.is_read_by(old.get("library_name")) else None
    changes: Json = {
        "base_model": base,
        _RELATION: "quantized" if base and (release.is_quantized or is_of_quantized) else None,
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


def is_mended(card: Card) -> bool:
    """Whether the metadata was written for a converted model, by us or by its author."""
    return _OUR_TAG in _listed(card.metadata.get("tags")) or card.metadata.get(_RELATION) == "quantized"


def carried(card: Card, release: Release) -> Card | None:
    """A source's card, as it can stand beside the converted model. None: it says nothing wrong."""
    old = card.metadata
    bare = replace(card, body=SECTION.sub("", card.body))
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

"""The source's model card, whose metadata describes other files than those that are written."""

from collections import Counter

from weighbridge.converters.planning.plan import Plan
from weighbridge.ir.checkpoint import Checkpoint, Json
from weighbridge.ir.findings import Finding, WeighbridgeError
from weighbridge.ir.scheme import Fidelity
from weighbridge.storage import inventory
from weighbridge.storage.output.provenance import base_model
from weighbridge.storage.text import read_text

_CARD_BYTES = 1 << 20


def mended_readme(plan: Plan, model: Checkpoint, record: Json) -> tuple[dict[str, bytes], list[Finding]]:
    """No file if the source's can be copied as it is."""
    name = inventory.find_name(model.side_files, "README.md")
    if name is None or (plan.adapter.name == plan.source.format and plan.fidelity is Fidelity.EXACT):
        return {}, []
    from weighbridge.cards.front_matter import Card
    from weighbridge.cards.metadata import Release, carried

    try:
        card = Card.parse(read_text(model.side_files[name], _CARD_BYTES), name)
    except WeighbridgeError as error:
        message = "the model card cannot be read, so it is copied with metadata that may be wrong"
        return {}, [Finding("card-unread", "warning", message, name, found=str(error))]
    sizes: Counter[str] = Counter()
    for weight in model.weights.values():
        sizes[str(weight.scheme)] += weight.size
    release = Release(plan.adapter.name, [scheme for scheme, _ in sizes.most_common()], base_model(record))
    if (new := carried(card, release)) is None:
        return {}, []
    message = "the card's metadata described the source, and was changed; its text still does"
    fix = f"`weighbridge card REPORT --into {name}` adds this model's figures."
    if "base_model" not in new.metadata:
        fix += " Name the original there with --base-model."
    return {name: str(new).encode()}, [Finding("card-changed", "info", message, name, fix=fix)]

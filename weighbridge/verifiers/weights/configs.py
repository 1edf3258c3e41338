"""The verdicts on two checkpoints' configs."""

from collections.abc import Iterator

from weighbridge.families import Family, family_of
from weighbridge.ir.checkpoint import Checkpoint, Dialect
from weighbridge.ir.findings import Finding
from weighbridge.ir.scheme import Fidelity
from weighbridge.verifiers.alignment import Items, embedding_like, head_of, same_way_round
from weighbridge.verifiers.configs import TIE, config_changes
from weighbridge.verifiers.weights.pairs import Pair, Verdict, judge


def compare_configs(
    checkpoint: Checkpoint, reference: Checkpoint, ours: Items, theirs: Items
) -> Iterator[Verdict]:
    family = family_of(checkpoint.config)
    for change in config_changes(checkpoint, reference):
        if change.moves_logits and (
            change.key != TIE or _tie_matters(family, bool(change.found), ours, theirs)
        ):
            yield Verdict(None, findings=(change.finding("error"),))
    found, wanted = checkpoint.unknown_settings, reference.unknown_settings
    for key in sorted({key for key, _ in found.items() ^ wanted.items()}):
        message = "a quantization setting that is not understood differs from the reference's"
        expected, value = (side.get(key, "none")[:80] for side in (wanted, found))
        finding = Finding("setting-unknown", "warning", message, None, key, expected, value)
        yield Verdict(Fidelity.LOSSY, findings=(finding,))
    if reference.dialect and checkpoint.weights:
        yield from _activation_settings(checkpoint.dialect or Dialect(), reference.dialect)


def _activation_settings(ours: Dialect, theirs: Dialect) -> Iterator[Verdict]:
    message = "a setting of the activations' quantization is not the reference's"
    for key, wanted in theirs.activation_settings().items():
        found = ours.activation_settings().get(key)
        if found is None and key in theirs.untranslatable():
            finding = Finding("activations-differ", "warning", message, None, key, f"{wanted:g}", "none")
            yield Verdict(Fidelity.LOSSY, findings=(finding,))
        elif found not in (None, wanted):
            fix = "Restore it in config.json."
            finding = Finding(
                "activations-differ", "error", message, None, key, f"{wanted:g}", f"{found:g}", fix
            )
            yield Verdict(None, findings=(finding,))


def _tie_matters(family: Family, tied: bool, ours: Items, theirs: Items) -> bool:
    """Loaders ignore the stored head of a tied model, and make up the missing head of an untied one."""
    head = head_of(family, ours)
    if head is None or not tied:
        return head is None and not tied and head_of(family, theirs) is None
    embedding = embedding_like(family, ours, ours[head])
    return (
        embedding is not None and not judge(Pair(head, *same_way_round(ours[head], ours[embedding]))).fidelity
    )

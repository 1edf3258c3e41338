"""What a loader takes from a folder besides the weights that were checked."""

from collections.abc import Iterable, Iterator

from weighbridge.ir.findings import Finding
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.problems import Effect, Problem, limit, rewrite_as
from weighbridge.runtimes.runtime import Rule
from weighbridge.runtimes.stored import Stored
from weighbridge.storage import inventory


def other_files(stored: Stored) -> list[str]:
    source = stored.source
    return sorted({*source.files, *source.left_out}) if source.origin.root.is_dir() else []


def shadowing(names: Iterable[str]) -> Iterator[Problem]:
    for name in names:
        message = "a loader takes weights from this file, which the checks do not cover"
        fix = "Move it out of the folder, and remove transformers_weights from the config if it names it."
        yield Problem(Effect.UNAPPLIED, Finding("weights-shadowed", "warning", message, name, fix=fix))


def loads_every_file(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    """Without an index, servers load each safetensors file of the folder."""
    origin = stored.source.origin
    is_single = inventory.SINGLE_FILE in {path.name for path in origin.weight_files}
    if is_single and not (origin.root / inventory.INDEX).exists():
        yield from shadowing(n for n in other_files(stored) if n.endswith(".safetensors") and "/" not in n)


def settings_in_config(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    """For GPTQ and AWQ, whose first tools wrote the settings only to a file of their own."""
    if stored.settings is None:
        message = "config.json has no quantization_config, so the loader takes the model for a dense one"
        yield limit(message, rewrite_as(stored.format))


def fatal_note(code: str, effect: Effect) -> Rule:
    """The rule that the loader fails on what a reader only noted."""

    def rule(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
        return (Problem(effect, note) for note in stored.source.notes if note.code == code)

    return rule

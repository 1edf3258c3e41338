"""The loaders that the audit knows, and the severity of a rule that holds for only some of them."""

from collections.abc import Collection
from dataclasses import replace

from weighbridge.ir.findings import Finding, WeighbridgeError

# The release of each loader whose source the rules were read from.
RELEASES = {
    "transformers": "transformers 5.27.1 with compressed-tensors 0.21.0",
    "vllm": "vLLM 0.35.0",
    "sglang": "SGLang 1.0.1",
    "humming": "humming-kernels 0.1.21",
}
SERVERS = ("vllm", "sglang")

# Warnings of the readers that are fatal to some loaders.
FATAL_NOTES = {
    "legacy-config-key": ("transformers",),
    "humming-stacked-experts": (*SERVERS, "humming"),
}


def runtime_name(given: str | None) -> str | None:
    name = None if given is None else given.strip().lower()
    if name is not None and name not in RELEASES:
        raise WeighbridgeError(f"--runtime {given!r} is not one of {', '.join(RELEASES)}")
    return name


def for_loaders(finding: Finding, affected: Collection[str], runtime: str | None) -> Finding:
    """An error if the chosen runtime is affected. The message gains the releases that the rule came from."""
    if not affected:
        return finding
    if runtime is not None and runtime in affected:
        return replace(finding, severity="error", message=f"{finding.message} [{RELEASES[runtime]}]")
    return replace(finding, message=f"{finding.message} [{', '.join(RELEASES[name] for name in affected)}]")


def judge_note(note: Finding, runtime: str | None) -> Finding:
    return for_loaders(note, FATAL_NOTES.get(note.code, ()), runtime)

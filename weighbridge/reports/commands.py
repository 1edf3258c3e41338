"""Shell commands that a finding tells the user to run."""

import os
import shlex
from pathlib import Path

from weighbridge.reports.model import Report, Subject

WITHOUT_MODEL_CHECK = (
    "The model check runs only decoders that generate text. Test any other model in its own task, "
    'and gate it with a policy that has min_fidelity = "lossy" and a limit on weights.relative_error.'
)


def measuring_advice(report: Report, saved_as: Path | None = None, base: object = None) -> str:
    """The commands that measure a lossy checkpoint's quality and gate it. `saved_as` may be overwritten."""
    checkpoint, reference = report.checkpoint, report.reference
    assert reference is not None
    file = saved_as or f"{os.path.basename(os.path.abspath(checkpoint.path))}-quality.json"
    words = ["verify", _place(checkpoint), "--against", _place(reference), "--checks", "audit,weights,model"]
    has_lost_tensors = any(finding.code == "tensor-lost" for finding in report.findings)
    if reference.format not in ("dense", "turboquant") or has_lost_tensors:
        words.append("--allow-lossy")
    if report.base is not None and report.base.path != reference.path:
        base = report.base.path
    if base is not None:
        words += ["--base", _path(base)]
    if (audit := report.check("audit")) and audit.backend:
        words += ["--runtime", audit.backend]
    return (
        f"Run `{_line(*words, '--report', _path(file))}`, then `{gating_command(file, _place(checkpoint))}`."
    )


def gating_command(report: object, checkpoint: object | None) -> str:
    named = [] if checkpoint is None else ["--checkpoint", _path(checkpoint)]
    return _line("gate", _path(report), *named, "--policy", "quantized")


def _place(subject: Subject) -> str:
    """A Hub model is pinned, since its branch may have moved."""
    if subject.hub_commit:
        return f"{subject.path.partition('@')[0]}@{subject.hub_commit}"
    return _path(subject.path)


def _path(path: object) -> str:
    """A name that begins with a dash would be read as an option."""
    return os.path.join(os.curdir, str(path)) if str(path).startswith("-") else str(path)


def _line(*words: str) -> str:
    return " ".join(["weighbridge", *map(_quoted, words)])


def _quoted(word: str) -> str:
    """What a terminal cannot show is spelled in bytes, as bash and zsh read them."""
    if word.isprintable() and "`" not in word:
        return shlex.quote(word)
    return "$'" + "".join(chr(b) if bytes([b]).isalnum() else f"\\x{b:02x}" for b in os.fsencode(word)) + "'"

"""What a load in transformers has shown, as findings. The dry load and the real one share them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from weighbridge.ir.findings import Finding
from weighbridge.runtimes.problems import at_places
from weighbridge.runtimes.transformers.architectures import USE_DENSE


def failure(what: str, cause: str | None, tensors: Sequence[str] = ()) -> Finding:
    finding = Finding("loader-failed", "error", f"transformers {what}", found=cause, fix=USE_DENSE)
    return at_places(finding, tensors) if tensors else finding


def key_findings(keys: Mapping[str, Any]) -> Iterator[Finding]:
    """`keys` is the loading info of `from_pretrained`."""
    if missing := sorted(keys["missing_keys"]):
        message = "transformers does not find this tensor, and leaves it at random values"
        yield at_places(Finding("loader-keys-missing", "error", message), missing)
    if misshapen := sorted(keys["mismatched_keys"]):
        _, found, expected = misshapen[0]
        message = "transformers needs this tensor in another shape"
        shapes = str(list(expected)), str(list(found))
        finding = Finding("loader-keys-misshapen", "error", message, None, None, *shapes)
        yield at_places(finding, [name for name, _, _ in misshapen])
    if unused := sorted(keys["unexpected_keys"]):
        yield at_places(
            Finding("loader-keys-unused", "warning", "transformers does not use this tensor"), unused
        )

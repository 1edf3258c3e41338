"""Convert quantized LLM checkpoints between runtimes, and prove that the weights arrived.

The names in `__all__` are the public interface. Every module below this one is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from weighbridge._version import __version__

if TYPE_CHECKING:
    from weighbridge.cards.card import card
    from weighbridge.converters.convert import convert
    from weighbridge.formats.inspection import inspect
    from weighbridge.formats.opening import open_checkpoint as open
    from weighbridge.inference.kv_cache import TurboQuantCache
    from weighbridge.inference.loading import load_model
    from weighbridge.ir.checkpoint import Checkpoint
    from weighbridge.ir.findings import (
        CheckpointError,
        Finding,
        RefusedError,
        UnsupportedError,
        WeighbridgeError,
    )
    from weighbridge.ir.scheme import Fidelity
    from weighbridge.reports.model import Check, Layer, Report
    from weighbridge.verifiers.audit.audit import audit
    from weighbridge.verifiers.gate.documents import read_report
    from weighbridge.verifiers.gate.gate import GateResult, gate
    from weighbridge.verifiers.verify import verify

# Each name is imported on first use: a command then pays only for the libraries that it needs.
_HOMES = {
    "open": "formats.opening:open_checkpoint",
    "convert": "converters.convert:convert",
    "verify": "verifiers.verify:verify",
    "audit": "verifiers.audit.audit:audit",
    "gate": "verifiers.gate.gate:gate",
    "inspect": "formats.inspection:inspect",
    "card": "cards.card:card",
    "load_model": "inference.loading:load_model",
    "read_report": "verifiers.gate.documents:read_report",
    "TurboQuantCache": "inference.kv_cache:TurboQuantCache",
    "GateResult": "verifiers.gate.gate:GateResult",
    "Checkpoint": "ir.checkpoint:Checkpoint",
    "Fidelity": "ir.scheme:Fidelity",
    "Report": "reports.model:Report",
    "Check": "reports.model:Check",
    "Layer": "reports.model:Layer",
    "Finding": "ir.findings:Finding",
    "WeighbridgeError": "ir.findings:WeighbridgeError",
    "CheckpointError": "ir.findings:CheckpointError",
    "UnsupportedError": "ir.findings:UnsupportedError",
    "RefusedError": "ir.findings:RefusedError",
}

__all__ = [
    "Check",
    "Checkpoint",
    "CheckpointError",
    "Fidelity",
    "Finding",
    "GateResult",
    "Layer",
    "RefusedError",
    "Report",
    "TurboQuantCache",
    "UnsupportedError",
    "WeighbridgeError",
    "__version__",
    "audit",
    "card",
    "convert",
    "gate",
    "inspect",
    "load_model",
    "open",
    "read_report",
    "verify",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module, _, attribute = _HOMES[name].partition(":")
        return getattr(import_module(f"{__name__}.{module}"), attribute)

    def __dir__() -> list[str]:
        return __all__

"""Running every rule over a set of sidecars, and saying which rules could not run."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from weighbridge.formats.turboquant.json_schemas import POLARQUANT, TURBOQUANT_KINDS, Kind
from weighbridge.formats.turboquant.runtimes import runtime_findings
from weighbridge.formats.turboquant.sidecar import Sidecar, read_sidecar
from weighbridge.ir.findings import CheckpointError, Finding, UnsupportedError, WeighbridgeError
from weighbridge.reports.model import Check
from weighbridge.verifiers.job import Outcome, skipped
from weighbridge.verifiers.sidecars.consistency import consistency_findings, disagreements
from weighbridge.verifiers.sidecars.manifest import manifest_era, manifest_findings, recomputed_pin_findings
from weighbridge.verifiers.sidecars.model import Model, config_findings, polarquant_findings, tensor_findings


@dataclass
class _Tally:
    """One check, over all the sidecars."""

    name: str
    passed_summary: str
    findings: list[Finding] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    # The files that were left out, each with the first reason.
    omitted: dict[Path, str] = field(default_factory=dict)

    def add(self, label: str, findings: Iterable[Finding]) -> bool:
        """Record that the check ran on one sidecar, and say whether that passed."""
        new = list(findings)
        self.findings += new
        self.checked.append(label)
        return not any(finding.severity == "error" for finding in new)

    def outcome(self) -> Outcome:
        if not self.checked:
            return skipped(self.name, "; ".join(dict.fromkeys(self.omitted.values())))
        errors = sum(finding.severity == "error" for finding in self.findings)
        result = f"{errors} error{'s' * (errors > 1)}" if errors else self.passed_summary
        parts = [f"{', '.join(self.checked)}: {result}"]
        parts += (f"skipped {path.name}: {reason}" for path, reason in self.omitted.items())
        check = Check(name=self.name, status="failed" if errors else "passed", summary="; ".join(parts))
        return Outcome(check, self.findings)


def _omit(path: Path, reason: str, *tallies: _Tally) -> None:
    for tally in tallies:
        tally.omitted.setdefault(path, reason)


class _Audit:
    def __init__(self, kernel_source: Path | None) -> None:
        self.kernel_source = kernel_source
        self.schema = _Tally("sidecar-schema", "well-formed and consistent")
        self.manifest = _Tally("sidecar-manifest", "no fault in the kernel manifest")
        self.pins = _Tally("sidecar-pins", "the pins match the kernel source")
        self.config = _Tally("sidecar-config", "the geometry is the config's")
        self.tensors = _Tally("sidecar-tensors", "the weights have that geometry")
        self.runtime = _Tally("sidecar-runtime", "nothing that the library rejects")
        self.on_model = (self.config, self.tensors, self.runtime)
        self.well_typed: list[Sidecar] = []

    def run(self, kind: Kind, path: Path, model: Model) -> None:
        try:
            sidecar = read_sidecar(kind, path)
        except CheckpointError as error:
            self.schema.add(path.name, [error.finding])
            _omit(path, "the sidecar cannot be read", self.manifest, self.pins, *self.on_model)
            return
        is_well_typed = self.schema.add(path.name, sidecar.field_findings())
        if path.name != kind.file:
            message = "gates and runtimes look for this sidecar under another name"
            note = Finding(
                "sidecar-name", "warning", message, sidecar.file, expected=kind.file, fix="Rename it."
            )
            self.schema.findings.append(note)
        if sidecar.is_stand_in:
            _omit(path, "the sidecar is a stand-in", self.manifest, self.pins, *self.on_model)
            return
        self._check_manifest(sidecar)
        if not is_well_typed:
            _omit(path, "the sidecar's fields are damaged", *self.on_model)
        elif sidecar.is_release:
            _omit(path, "a release record states no geometry", *self.on_model)
        else:
            self.well_typed.append(sidecar)
            self.schema.findings += consistency_findings(sidecar)
            self._check_model(sidecar, model)

    def outcomes(self) -> list[Outcome]:
        self.schema.findings += disagreements(self.well_typed)
        return [tally.outcome() for tally in (self.schema, self.manifest, self.pins, *self.on_model)]

    def _check_manifest(self, sidecar: Sidecar) -> None:
        path, findings = sidecar.path, manifest_findings(sidecar)
        if any(finding.severity == "error" for finding in findings):
            self.manifest.add(path.name, findings)
            _omit(path, "the manifest is damaged", self.pins)
            return
        era = manifest_era(sidecar)
        if era < 2:
            _omit(path, "the manifest holds no digests", self.pins)
        elif self.kernel_source is None:
            _omit(path, "the pins are taken as copied; --kernel-source DIR recomputes them", self.pins)
        elif self.pins.add(path.name, recomputed_pin_findings(sidecar, self.kernel_source)):
            findings = [finding for finding in findings if finding.code != "manifest-pin-unknown"]
        self.manifest.add(f"{path.name} (era {era})", findings)

    def _check_model(self, sidecar: Sidecar, model: Model) -> None:
        path = sidecar.path
        if model.checkpoint is None:
            _omit(path, "there are no weights", self.tensors)
        if sidecar.kind not in TURBOQUANT_KINDS:
            _omit(path, "there are rules only for the two TurboQuant libraries", self.runtime)
        if sidecar.kind is POLARQUANT:
            _omit(path, "PolarQuant states no geometry", self.config)
            if model.checkpoint is not None:
                self.tensors.add(path.name, polarquant_findings(sidecar, model.shapes))
            return
        try:
            if not model.config:
                raise UnsupportedError("there is no config.json")
            geometry = model.geometry(sidecar)
            if sidecar.kind in TURBOQUANT_KINDS:
                self.runtime.add(path.name, runtime_findings(geometry, sidecar.recipe(), sidecar.file))
        except UnsupportedError as error:
            _omit(path, str(error), *self.on_model)
        except CheckpointError as error:
            self.config.add(path.name, [error.finding])
            _omit(path, "the config is damaged", self.tensors, self.runtime)
        else:
            self.config.add(path.name, config_findings(sidecar, geometry))
            if model.checkpoint is not None:
                self.tensors.add(path.name, tensor_findings(sidecar, geometry, model.checkpoint))


def check_sidecars(found: Iterable[tuple[Kind, Path, Model]], kernel_source: Path | None) -> list[Outcome]:
    if kernel_source is not None and not kernel_source.is_dir():
        raise WeighbridgeError(f"--kernel-source {kernel_source} is not a folder")
    audit = _Audit(kernel_source)
    for kind, path, model in found:
        audit.run(kind, path, model)
    return audit.outcomes()

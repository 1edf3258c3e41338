"""A report as JUnit XML: a suite for each check, with a case for each layer, and a suite of findings."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from weighbridge.reports.caveats import verdict_caveat
from weighbridge.reports.model import Report, Status
from weighbridge.reports.printable import printable
from weighbridge.reports.wording import figures_text, location_of, subjects_of


def render_junit(report: Report) -> str:
    root = Element("testsuites", name=f"weighbridge {report.command}")
    overall = _child(root, "testsuite", name="verdict")
    properties = _child(overall, "properties")
    for name, value in _properties(report).items():
        _child(properties, "property", name=name, value=value)
    _case(
        overall,
        report.checkpoint.path,
        "passed" if report.passed else "failed",
        report.verdict + verdict_caveat(report.findings),
    )
    for check in report.checks:
        suite = _child(root, "testsuite", name=check.name)
        _case(suite, check.name, check.status, check.summary, figures_text(check.figures))
        for layer in check.layers:
            message = "; ".join(filter(None, (layer.scheme, layer.fidelity, layer.note)))
            _case(suite, layer.module, layer.status, message, figures_text(layer.figures))
    if report.findings:
        suite = _child(root, "testsuite", name="findings")
        for finding in report.findings:
            name = " ".join(filter(None, (finding.severity, finding.code, location_of(finding))))
            _case(suite, name, "failed" if finding.severity == "error" else "passed", str(finding))
    for element in (*root, root):
        for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("skipped", "skipped")):
            element.set(attribute, str(sum(1 for _ in element.iter(tag))))
        element.set("errors", "0")
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'


def _properties(report: Report) -> dict[str, str]:
    properties: dict[str, str | None] = {
        "schema_version": str(report.schema_version),
        "fidelity": report.fidelity,
    }
    for role, subject in subjects_of(report):
        key = role.lower()
        properties |= {
            key: subject.path,
            f"{key}.format": subject.format,
            f"{key}.commit": subject.hub_commit,
        }
        properties |= {f"{key}.sha256.{name}": digest for name, digest in subject.files.items()}
    properties |= {f"version.{name}": number for name, number in report.versions.items()}
    return {name: str(value) for name, value in properties.items() if value}


def _child(parent: Element, tag: str, **attributes: str) -> Element:
    # XML cannot hold most control characters at all, even as references.
    return SubElement(parent, tag, {key: printable(value) for key, value in attributes.items()})


def _case(suite: Element, name: str, status: Status, message: str, figures: str = "") -> None:
    case = _child(suite, "testcase", classname=f"weighbridge.{suite.get('name')}", name=name)
    if status != "passed":
        _child(case, "failure" if status == "failed" else "skipped", message=message)
    _child(case, "system-out").text = printable("; ".join(filter(None, (message, figures))))

import base64
import hashlib
import json
import math
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt

from tests.support.planting import save_tensors
from weighbridge.ir.findings import Finding, WeighbridgeError, fold_findings
from weighbridge.reports.files import RENDERERS, write_report
from weighbridge.reports.heatmap import heat_maps
from weighbridge.reports.model import Check, Layer, Report, Subject
from weighbridge.reports.printable import printable
from weighbridge.verifiers.gate.documents import read_report

MARKUP = (
    '</script><img src=x onerror="f()">|`a`*b*_c_[d](e) ![f](g) ~~h~~ &amp; ]]> {{7*7}} [bold]\x1b[2J\n# i\\'
)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.structure, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.structure.append((tag, [name for name, _ in attributes]))

    def handle_data(self, data):
        self.text += data


def layer(module, error, status="passed"):
    return Layer(module=module, scheme="int4-g128", status=status, figures={"relative_error": error})


def report_of(layers, text="model", findings=()):
    check = Check(
        name=text, status="failed", summary=text, backend=text, figures={text: math.nan}, layers=layers
    )
    subject = Subject(path=text, format=text, hub_commit=text, files={text: text})
    return Report(
        command="verify",
        verdict="fail",
        checkpoint=subject,
        reference=subject,
        checks=[check, Check(name="model", status="skipped", summary=text)],
        findings=list(findings),
        versions={text: text},
    )


def report_saying(text):
    finding = Finding(text, "error", text, text, text, text, text, text, 2, (text,))
    noted = Layer(module=f"{text}.0.{text}", scheme=text, status="failed", figures={text: 1}, note=text)
    return report_of([noted], text, [finding])


def test_markup_stays_text_in_html():
    hostile, plain = (RENDERERS[".html"](report_saying(text)) for text in (MARKUP, "x`a`x"))
    assert Page(hostile).structure == Page(plain).structure
    assert printable(MARKUP) in Page(hostile).text
    table = json.loads(re.search(r'application/json">(.*?)</script>', hostile)[1])
    assert table["rows"][0][1] == printable(MARKUP)


def test_markup_stays_text_in_markdown():
    parser = MarkdownIt().enable(["table", "strikethrough"])
    hostile, plain = (Page(parser.render(RENDERERS[".md"](report_saying(text)))) for text in (MARKUP, "x!"))
    assert hostile.structure == plain.structure
    assert hostile.text == plain.text.replace("x!", printable(MARKUP))


def test_markdown_makes_no_links_or_mentions():
    markdown = RENDERERS[".md"](report_saying("ask @someone, see https://example.org, www.example.org, #12"))
    assert not re.search(r"@someone|://|www\.|#12\b(?!4)", markdown)


def test_markup_stays_text_in_junit():
    root = ElementTree.fromstring(RENDERERS[".xml"](report_saying(MARKUP + "\0\uffff\ud800")))
    assert root[1].get("name") == printable(MARKUP + "\0\uffff\ud800")
    assert [root.get(name) for name in ("tests", "failures", "skipped")] == ["5", "4", "1"]


def test_markup_stays_text_in_the_terminal(cli, tmp_path):
    save_tensors(tmp_path / "x.safetensors", {MARKUP: np.full(1, np.nan)})
    _, out, _ = cli("audit", tmp_path / "x.safetensors", "--report", tmp_path / "report.json")
    assert printable(MARKUP) in out
    assert len(out.splitlines()) == 3
    assert "\x1b" not in out + cli("report", tmp_path / "report.json")[1]
    assert read_report(tmp_path / "report.json").findings[0].tensor == MARKUP


def test_the_page_needs_nothing_else_and_may_run_its_script():
    html = RENDERERS[".html"](report_of([layer("model.layers.0.up", 0.1)]))
    assert not {"src", "href"} & {name for _, names in Page(html).structure for name in names}
    script = re.search(r"<script>(.*)</script>", html, re.DOTALL)[1]
    assert f"sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}" in html


def test_a_heat_map_shows_the_worst_expert_of_each_layer():
    layers = [layer(f"model.layers.{n}.mlp.experts.{e}.up", 0.1) for n in (0, 10, 2) for e in range(4)]
    layers[5] = layer(layers[5].module, 0.4)
    layers[11] = layer(layers[11].module, None, "failed")
    (heat,) = heat_maps(report_of([*layers, layer("model.layers.0.attn.q", 0), layer("head", 9)]).checks[0])
    assert heat.columns == ["attn.q", "mlp.experts.*.up"]
    shades = {number: [cell and cell.shade for cell in cells] for number, cells in heat.rows}
    assert shades == {0: ["zero", "shade0"], 2: [None, "failed"], 10: [None, "shade5"]}
    assert (heat.rows[2][1][1].module, heat.rows[2][1][1].count) == (layers[5].module, 4)


def test_twenty_thousand_modules_fit_a_comment_and_a_page():
    report = report_of(
        [layer(f"model.layers.{n % 50}.experts.{n // 50}.up", n * 1e-6) for n in range(20_000)]
    )
    markdown, html = RENDERERS[".md"](report), RENDERERS[".html"](report)
    assert ("model.layers.49.experts.399.up" in markdown, len(markdown) < 65_536) == (True, True)
    assert (html.count("int4-g128"), html.count("<td") < 200) == (20_000, True)


def test_a_saved_report_renders_again_to_the_same_files(cli, tmp_path):
    save_tensors(tmp_path / "x.safetensors", {"a.weight": np.full(1, np.nan)})
    first, again = (
        [tmp_path / folder / f"r{suffix}" for suffix in RENDERERS] for folder in ("first", "again")
    )
    assert cli("audit", tmp_path / "x.safetensors", *(f"--report={path}" for path in first))[0] == 1
    assert cli("report", first[0], *again)[0] == 0
    assert [path.read_bytes() for path in first] == [path.read_bytes() for path in again]
    assert cli("report", first[0])[1] == first[1].read_text()
    digest = hashlib.sha256((tmp_path / "x.safetensors").read_bytes()).hexdigest()
    assert all(digest in path.read_text() for path in first)
    assert cli("report", first[3])[0] == 2


@pytest.mark.parametrize("name", ["model", "not UTF-8: \udcff"])
def test_json_holds_no_nan(tmp_path, name):
    report = report_of([layer("up", math.inf)])
    report.checkpoint.files = {name: "0"}
    write_report(report, tmp_path / "r.json")
    document = json.loads((tmp_path / "r.json").read_text(), parse_constant=pytest.fail)
    assert document["checks"][0]["layers"][0]["figures"] == {"relative_error": None}


def test_a_place_that_cannot_take_a_report(tmp_path):
    (tmp_path / "folder.json").mkdir()
    (tmp_path / "file").touch()
    for name in ("folder.json", "file/deep/r.json", "r.txt"):
        with pytest.raises(WeighbridgeError, match=name):
            write_report(report_of([]), tmp_path / name)


def test_findings_fold_across_shards_and_the_gravest_comes_first():
    alike = [Finding("b", "error", "not in its shard", tensor=f"t{n}", found=f"shard-{n}") for n in range(20)]
    folded = fold_findings(
        [Finding("a", "info", "x"), *alike, alike[0], Finding("b", "warning", "x", tensor="t3")]
    )
    assert [(finding.code, finding.count) for finding in folded] == [("b", 20), ("a", 1)]

"""The commands and programs that the docs show, run on a tiny model; and the docs' links."""

import re
import shlex
from pathlib import Path

import pytest

import weighbridge
from tests.support.models import save_model

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


def commands(page):
    lines = "".join(blocks(page, "console")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[2:] for line in lines if line.startswith("$ weighbridge ")]


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A folder with `dense`, `w4a16` and `text.txt`, which the pages take for granted."""
    monkeypatch.chdir(tmp_path)
    save_model(
        tmp_path / "dense",
        tokenizer=True,
        hidden_size=128,
        intermediate_size=128,
        num_attention_heads=2,
        max_position_embeddings=512,
    )
    (tmp_path / "text.txt").write_text((ROOT / "docs" / "convert.md").read_text(encoding="utf-8")[:3000])
    weighbridge.convert("dense", "w4a16", "compressed-tensors", scheme="w4a16-g64")


@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
def test_the_commands_run(cli, workspace, page):
    for words in commands(page):
        code, output, errors = cli(*("dense" if word == MODEL else word for word in words))
        assert code == 0, (words, output, errors)


def test_the_python_example_runs(workspace, capsys):
    (example,) = blocks(ROOT / "docs" / "python.md", "python")
    exec(example, {})
    assert "is lossy" in capsys.readouterr().out


def test_the_public_names_are_those_listed():
    table = (ROOT / "docs" / "python.md").read_text(encoding="utf-8").partition("## Public names")[2]
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    assert {name for cell in cells for name in re.findall(r"(?:^|, )`(\w+)", cell)} == set(
        weighbridge.__all__
    )
    assert all(getattr(weighbridge, name) for name in weighbridge.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE) if anchor else ()
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings
        ]

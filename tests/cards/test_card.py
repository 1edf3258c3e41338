"""`weighbridge card`, and the README that a conversion carries, as the Hub's library reads them."""

import json
import shlex
import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from safetensors.torch import load_file, save_file
from transformers import GPT2Config, GPT2LMHeadModel

import weighbridge
from tests.support.checkpoints import codes_of, dense_llama
from tests.support.fixtures import DATA
from tests.support.models import save_model
from weighbridge import RefusedError, WeighbridgeError

CT = "compressed-tensors"
BODY = "\n# Tiny\n\nMy own words: ünïcode, --- and all.\n\n---\n\n## Licence\nSee LICENSE.\n"
README = f"""---
# chosen by legal
license: other
license_name: "tiny: 1.0"
library_name: transformers
base_model:
- org/pretrained
tags: [chat, onnx, safetensors, "8-bit"]
model-index:
- name: tiny
  results: []
extra_gated_prompt: >-
  Be kind.
---
{BODY}"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    root = tmp_path_factory.mktemp("private")
    dense = save_model(
        root / "dense", tokenizer=True, hidden_size=128, intermediate_size=128, num_hidden_layers=1
    )
    (dense / "README.md").write_text(README)
    options = {"scheme": "w8a16-g32", "model_id": "org/tiny", "runtime": "vllm", "tensor_parallel": 2}
    weighbridge.convert(dense, root / "w8", CT, **options, report=root / "convert.json")
    checks = {"checks": "audit,weights,model", "allow_lossy": True, "max_tokens": 128}
    assert weighbridge.verify(root / "w8", dense, **checks, report=root / "verify.json").passed
    return root


def saved(release, name="verify.json"):
    return weighbridge.read_report(release / name)


def test_the_card_gives_the_hubs_metadata_and_the_reports_figures(cli, release):
    code, text, errors = cli("card", release / "verify.json", "--repo", "me/tiny-w8")
    assert (code, errors) == (0, "") and text == weighbridge.card(saved(release), repo="me/tiny-w8")
    assert ModelCard(text).data.to_dict() == {
        "base_model": "org/tiny",
        "base_model_relation": "quantized",
        "tags": [CT, "8-bit", "quantized", "weighbridge"],
    }
    figures = saved(release).check("model").figures
    for fact in (
        f"{figures['kl']:.3g}",
        f"{figures['top1_agreement']:.1%}",
        "vllm serve me/tiny-w8\n",
        "(8.51 in",
    ):
        assert fact in text
    assert str(release.parent) not in text and "not started" in text


def test_what_was_not_measured_is_not_claimed(release):
    text = weighbridge.card(release / "convert.json")
    assert "was not measured" in text and "KL" not in text and "Run in" not in text
    assert "vllm serve ./w8 --tensor-parallel-size 2\n" in text
    assert "were not compared" in weighbridge.card(weighbridge.audit(release / "w8"))
    some = weighbridge.verify(release / "w8", release / "w8", checks="weights", layers="q_proj")
    assert "Only 1 layers were compared" in weighbridge.card(some)
    assert "No runtime was checked" in weighbridge.card(some)


def test_a_report_that_failed_or_read_nothing_gives_no_card(cli, release, tmp_path):
    failed = weighbridge.verify(
        release / "w8", dense_llama(tmp_path / "other"), checks="weights", report=tmp_path / "r.json"
    )
    assert cli("card", tmp_path / "r.json", "--into", tmp_path / "README.md")[:2] == (1, "")
    assert not (tmp_path / "README.md").exists()
    with pytest.raises(RefusedError, match="weights check failed"):
        weighbridge.card(failed.model_copy(update={"verdict": "pass"}))
    with pytest.raises(WeighbridgeError, match="no check of this report"):
        weighbridge.card(weighbridge.convert(release / "w8", tmp_path / "out", "dense", dry_run=True))
    with pytest.raises(WeighbridgeError, match="several checkpoints"):
        weighbridge.card(weighbridge.audit([release / "w8"]))
    for option in ("--base-model", "--repo"):
        assert cli("card", release / "verify.json", option, "a/b\nlicense: mit")[0] == 2


def test_a_report_of_the_first_release_gives_what_it_holds(cli):
    code, text, errors = cli("card", DATA / "released" / "v1" / "report.json")
    assert code == 0 and "--base-model" in errors
    assert ModelCard(text).data.to_dict() == {"tags": ["humming", "4-bit", "quantized", "weighbridge"]}
    assert "100.0% `nvfp4`" in text and "Bits a weight" not in text and "No runtime was checked" in text


def test_names_stay_text(release):
    name = "a b'$(x)```<img src=x>|[l](u)"
    document = json.loads((release / "verify.json").read_text())
    document["checkpoint"] |= {"path": f"/home/me/{name}", "format": f"{name}\n---\nlicense: mit"}
    document["reference"]["format"] = document["versions"]["weighbridge"] = f"{name}\n# heading"
    document["checks"][0]["figures"][f"share of {name}"] = 0.5
    document["findings"] = [{"code": name, "severity": "warning", "message": "/home/me"}]
    card = ModelCard(weighbridge.card(weighbridge.Report.model_validate(document)))
    assert card.data.license is None and "/home/me" not in card.text
    parser = MarkdownIt().enable("table")
    assert not any(tag in parser.render(card.text) for tag in ("<img", 'href="u"', "<h1"))
    (command,) = (token.content for token in parser.parse(card.text) if token.type == "fence")
    assert shlex.split(command) == ["vllm", "serve", f"./{name}"]


def test_a_conversion_mends_the_metadata_and_loses_no_word(release):
    text = (release / "w8" / "README.md").read_text()
    card = ModelCard(text)
    assert card.text == BODY and card.data.to_dict() == {
        "license": "other",
        "license_name": "tiny: 1.0",
        "library_name": "transformers",
        "extra_gated_prompt": "Be kind.",
        "base_model": "org/tiny",
        "base_model_relation": "quantized",
        "tags": ["chat", "8-bit", CT, "quantized", "weighbridge"],
    }
    assert all(word in text for word in ("# chosen by legal", "org/pretrained", "onnx", "name: tiny"))


def test_a_second_conversion_keeps_the_base_and_drops_the_first_ones_figures(release, tmp_path):
    source = shutil.copytree(release / "w8", tmp_path / "w8")
    weighbridge.card(release / "verify.json", into=source)
    weighbridge.convert(source, tmp_path / "humming", "humming")
    card = ModelCard.load(tmp_path / "humming" / "README.md")
    assert card.data.base_model == "org/tiny" and card.data.library_name is None
    assert "humming" in card.data.tags and CT not in card.data.tags and card.text.strip() == BODY.strip()


@pytest.mark.parametrize(
    ("readme", "finding"),
    [
        (BODY, None),
        (f"---\nlicense: mit\n---\n{BODY}", None),
        ("---\ntags: [a\n---\n", "card-unread"),
        ("---\n- a\n---\n", "card-unread"),
        (
            "---\nk0: &k0 [a]\n"
            + "".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}]\n" for n in range(60))
            + "---\n",
            "card-unread",
        ),
    ],
)
def test_a_readme_with_nothing_to_mend_is_copied(tmp_path, readme, finding):
    (dense_llama(tmp_path / "dense", layers=1) / "README.md").write_text(readme)
    report = weighbridge.convert(tmp_path / "dense", tmp_path / "w8", CT, scheme="w8a16")
    assert (tmp_path / "w8" / "README.md").read_text() == readme
    assert {code for code in codes_of(report, "warning") if code.startswith("card")} == {finding} - {None}


@pytest.mark.parametrize("form", ["{}", "{{{}}}"])
def test_values_that_look_like_numbers_or_flags_stay_as_written(release, tmp_path, form):
    (tmp_path / "README.md").write_text(
        "---\n" + form.format('tags: [no, 1.10, "on", 007, 2024-13-01]') + "\n---\n"
    )
    assert "- no\n- 1.10\n- 'on'\n- 007\n- 2024-13-01\n" in weighbridge.card(
        release / "convert.json", into=tmp_path
    )


def test_another_quantizers_card_keeps_its_base_and_a_dense_copy_its_ancestry(release, tmp_path):
    theirs = shutil.copytree(release / "w8", tmp_path / "theirs", ignore=lambda *_: ["weighbridge.json"])
    (theirs / "README.md").write_text(f"---\nbase_model: org/tiny\ntags: [{CT}, w8a16]\n---\n")
    weighbridge.convert(theirs, tmp_path / "humming", "humming")
    data = ModelCard.load(tmp_path / "humming" / "README.md").data
    assert (data.base_model, data.base_model_relation, data.tags[0]) == ("org/tiny", "quantized", "humming")
    weighbridge.convert(release / "dense", tmp_path / "half", "dense", dtype="float16", model_id="org/tiny")
    assert ModelCard.load(tmp_path / "half" / "README.md").data.base_model == ["org/pretrained"]


def test_a_base_that_is_not_known_is_not_guessed(tmp_path):
    (dense_llama(tmp_path / "dense", layers=1) / "README.md").write_text(README)
    weighbridge.convert(tmp_path / "dense", tmp_path / "w8", CT, scheme="w8a16")
    assert not ModelCard.load(tmp_path / "w8" / "README.md").data.to_dict().keys() & {
        "base_model",
        "base_model_relation",
    }


@pytest.mark.parametrize(
    ("readme", "encoding"),
    [
        (README, "utf-8"),
        (README.replace("\n", "\r\n"), "utf-16"),
        (f"---\n{{license: other, tags: onnx}}\n---\n{BODY}", "utf-8-sig"),
        (f"---\ntags: &t [onnx]\nlicense: other\nlanguage: *t\n---\n{BODY}", "utf-8"),
    ],
)
def test_a_readme_is_updated_in_place_however_often(release, tmp_path, readme, encoding):
    path = tmp_path / "README.md"
    path.write_bytes(readme.encode(encoding))
    weighbridge.card(release / "convert.json", into=path)
    once = weighbridge.card(release / "verify.json", into=path)
    assert weighbridge.card(release / "verify.json", into=path) == once == path.read_text()
    card = ModelCard.load(path)
    assert (card.data.license, card.data.base_model) == ("other", "org/tiny") and "onnx" not in card.data.tags
    assert card.text.endswith(BODY) and card.text.count("## Quantization") == 1 and "KL" in card.text


def test_the_gate_still_passes_a_release_that_got_its_card(release, tmp_path):
    copy = tmp_path / "humming"
    weighbridge.card(
        weighbridge.convert(release / "w8", copy, "humming", report=tmp_path / "r.json"),
        into=copy,
    )
    assert weighbridge.gate(tmp_path / "r.json", copy).passed


def test_the_card_of_a_quantized_cache_gives_the_kv_checks_figures(release, tmp_path):
    weighbridge.convert(release / "dense", tmp_path / "tq", "turboquant")
    report = weighbridge.verify(tmp_path / "tq", checks="audit,kv", max_tokens=16)
    text, figures = weighbridge.card(report, base_model="org/tiny"), report.check("kv").figures
    assert f"{figures['compression']:.2f} times smaller" in text and f"{figures['kl']:.3g}" in text
    assert ModelCard(text).data.base_model_relation == "quantized" and "weighbridge generate ./tq" in text


def test_an_unquantized_copy_is_not_listed_as_a_fine_tune_of_its_source(release):
    report = weighbridge.audit(release / "dense")
    report.check("audit").profile.base_model = "org/tiny"
    card = ModelCard(weighbridge.card(report))
    assert card.data.base_model is None and "org/tiny" in card.text


def test_a_named_base_counts_for_a_dense_model_too(release):
    data = ModelCard(weighbridge.card(weighbridge.audit(release / "dense"), base_model="org/tiny")).data
    assert data.to_dict() == {"base_model": "org/tiny", "tags": ["weighbridge"]}


@pytest.mark.parametrize(
    ("subject", "repo", "command"),
    [
        ({"path": "/home/me/m.gguf"}, None, "--model ./m.gguf"),
        ({"path": "/home/me/m.gguf"}, "me/m", "--hf-repo me/m --hf-file m.gguf"),
        (
            {"path": "/home/me/m", "files": {"m-00002-of-00002.gguf": "", "m-00001-of-00002.gguf": ""}},
            None,
            "--model ./m/m-00001-of-00002.gguf",
        ),
        ({"path": "me/m/a.gguf@refs/pr/1", "hub_commit": "c"}, None, "--hf-repo me/m --hf-file a.gguf"),
        ({"path": "me/m/q4/a.gguf", "hub_commit": "c"}, None, "--model ./a.gguf"),
    ],
)
def test_llama_cpp_is_given_a_file_and_no_gpu_is_named(release, subject, repo, command):
    report = saved(release)
    report.checkpoint = report.checkpoint.model_copy(update={"format": "gguf", "files": {}} | subject)
    report.check("audit").profile.runtimes = {"llama.cpp": "llama.cpp"}
    text = weighbridge.card(report, repo=repo)
    assert f"\nllama-server {command}\n" in text and "GPU" not in text


@pytest.mark.parametrize(("path", "place"), [("me/m@v2", "me/m"), ("me/m/w8@v2", "./w8")])
def test_a_subfolder_is_not_served_as_its_repository(release, path, place):
    report = saved(release)
    report.checkpoint.path, report.checkpoint.hub_commit = path, "c"
    assert f"vllm serve {place}\n" in weighbridge.card(report)


def test_an_mxfp4_model_is_not_tagged_nvfp4(release):
    report = saved(release)
    report.checkpoint.format = "nvfp4"
    for scheme in ("mxfp4", "nvfp4"):
        report.check("audit").figures = {f"share of {scheme}": 1}
        assert ("nvfp4" in ModelCard(weighbridge.card(report)).data.tags) == (scheme == "nvfp4")


def test_gpt2s_masks_are_no_parameters_and_its_warnings_name_their_loader(tmp_path):
    config = GPT2Config(vocab_size=64, n_embd=64, n_layer=1, n_head=2, n_positions=64)
    (model := GPT2LMHeadModel(config)).save_pretrained(tmp_path / "dense")
    file = tmp_path / "dense" / "model.safetensors"
    save_file(load_file(file) | {"transformer.h.0.attn.bias": torch.ones(1, 1, 64, 64)}, file)
    report = weighbridge.convert(tmp_path / "dense", tmp_path / "w3", "gptq", scheme="w3a16-g32")
    text = weighbridge.card(report)
    assert f"| Parameters | {model.num_parameters():,} |" in text
    assert "`loader-limit` in vLLM" in text and "`loader-architecture-limit` in transformers" in text
    # That conversion would be refused.
    assert not any(f"--to {CT}" in (finding.fix or "") for finding in report.findings)


def test_a_conversion_leaves_its_sources_reports_behind(release, tmp_path):
    source = shutil.copytree(release / "w8", tmp_path / "w8")
    weighbridge.audit(source, report=[source / f"proof.{suffix}" for suffix in ("json", "html", "md", "xml")])
    shutil.copy(source / "proof.json", source / "README.json")
    (source / "eval.json").write_text('{"schema_version": 1, "command": "eval"}')
    weighbridge.convert(source, tmp_path / "next", "humming")
    names = {path.name for path in (tmp_path / "next").iterdir()}
    left_out = json.loads((tmp_path / "next" / "weighbridge.json").read_text())["left_out"]
    assert len(left_out) == 5 and names.isdisjoint(left_out) and names >= {"README.md", "eval.json"}
    assert not codes_of(weighbridge.audit(tmp_path / "next", against=source), "warning")


def test_the_report_is_found_in_its_release(release, tmp_path):
    folder = shutil.copytree(release / "w8", tmp_path / "w8")
    shutil.copy(release / "verify.json", folder)
    assert weighbridge.card(folder) == weighbridge.card(release / "verify.json")

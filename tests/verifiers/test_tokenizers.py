"""Tokenizers and chat templates, compared by what they do."""

import json
import subprocess
import sys

import pytest
import transformers

import weighbridge
from tests.support.checkpoints import dense_llama
from tests.support.edits import Edit
from tests.support.planting import codes_of, only
from tests.support.tokenizers import KINDS, TEMPLATE, save_small_tokenizer
from weighbridge.verifiers.tokenizers import TokenizerFiles, compare_tokenizers

FAST, SETTINGS, JINJA = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
TRUNCATION = {"direction": "Right", "max_length": 512, "strategy": "LongestFirst", "stride": 0}
PADDING = {"strategy": {"Fixed": 64}, "direction": "Right", "pad_to_multiple_of": None, "pad_id": 0}
PADDING |= {"pad_type_id": 0, "pad_token": "<s>"}
OWN_CODE = Edit(SETTINGS, ("auto_map",), {"AutoTokenizer": ["own.Tokenizer", None]})


@pytest.fixture
def pair(tmp_path):
    """Makes a checkpoint and its reference. `shared` are edits of both."""

    def make(*edits, kind="plain", template=TEMPLATE, shared=()):
        folders = [dense_llama(tmp_path / name, layers=1) for name in ("checkpoint", "reference")]
        for folder, own in zip(folders, (edits, ()), strict=True):
            save_small_tokenizer(folder, kind, template)
            for edit in (*shared, *own):
                edit.apply(folder)
        return folders

    return make


def audit(folders):
    return weighbridge.audit(folders[0], against=folders[1])


@pytest.mark.parametrize(
    ("edit", "code", "words"),
    [
        (Edit(FAST, ("post_processor",), None), "tokenizer-differs", "put around a text"),
        (Edit(FAST, ("model", "merges"), lambda old: old[:4], "few"), "tokenizer-differs", "other token ids"),
        (
            Edit(FAST, ("model", "merges"), lambda old: old[:-1], "one"),
            "tokenizer-differs",
            "other token ids",
        ),
        (Edit(FAST, ("pre_tokenizer", "use_regex"), False), None, ""),
        (Edit(FAST, ("pre_tokenizer", "add_prefix_space"), True), "tokenizer-differs", "other token ids"),
        (Edit(FAST, ("decoder",), None), "tokenizer-differs", "decoded"),
        (Edit(FAST, ("model", "type"), "Novel"), "tokenizer-differs", "cannot use"),
        (Edit(FAST, ("truncation",), TRUNCATION), "tokenizer-length-fixed", "truncation"),
        (Edit(FAST, ("padding",), PADDING), "tokenizer-length-fixed", "padding"),
        (Edit(SETTINGS, ("eos_token",), "<s>"), "tokenizer-differs", "eos_token"),
        (Edit(SETTINGS, ("model_max_length",), 512), "tokenizer-differs", "model_max_length"),
        (Edit(SETTINGS, ("pad_token",), "</s>"), None, ""),
        (Edit(SETTINGS, ("chat_template",), TEMPLATE + " "), "template-differs", "another prompt"),
        (Edit(JINJA, (), "{{ messages }}"), "template-differs", JINJA),
        (Edit(JINJA, (), TEMPLATE.replace("message in", "m in").replace("message[", "m[")), None, ""),
        (
            Edit("chat_template.json", ("chat_template",), "{{ messages }}"),
            "template-differs",
            "template.json",
        ),
        (Edit("tokenizer.model", (), ""), "tokenizer-empty", "tokenizer.model"),
        (Edit(SETTINGS, (), lambda old: old.decode().encode("utf-16"), "UTF-16"), "text-encoding", "UTF-8"),
    ],
    ids=lambda each: str(each) if isinstance(each, Edit) else "",
)
def test_an_edit_is_named_if_it_changes_what_the_tokenizer_does(pair, edit, code, words):
    errors = [finding for finding in audit(pair(edit)).findings if finding.severity == "error"]
    assert any(f.code == code and words in str(f) for f in errors) if code else not errors


def with_token(content, special):
    return Edit(
        FAST, ("added_tokens",), lambda old: [*old, old[0] | {"content": content, "special": special}]
    )


@pytest.mark.parametrize("special", [False, True])
def test_only_a_special_token_may_be_gained(pair, special):
    report = audit(pair(with_token("of the", special)))
    assert only(report, "tokenizer-differs") and report.passed == special


def test_a_token_that_servers_parse_must_not_become_special(pair):
    hidden = Edit(FAST, ("added_tokens", -1, "special"), True)
    report = audit(pair(hidden, shared=[with_token("<think>", False)]))
    assert "hidden" in only(report, "tokenizer-differs").message and not report.passed


def test_the_order_of_two_merges_shows_where_they_overlap(pair):
    def with_merges(*merges):
        added = {"qz": 2000, "zx": 2001}
        return lambda model: model | {"vocab": model["vocab"] | added, "merges": [*model["merges"], *merges]}

    first, second = ["q", "z"], ["z", "x"]
    swapped = Edit(FAST, ("model", "merges"), lambda old: [*old[:-2], second, first])
    report = audit(pair(swapped, shared=[Edit(FAST, ("model",), with_merges(first, second))]))
    assert "qzx" in only(report, "tokenizer-differs").expected


def test_a_pipeline_that_only_other_loaders_take_from_the_file_counts(pair):
    report = audit(pair(Edit(FAST, ("pre_tokenizer",), {"type": "Whitespace"}), kind="gpt2"))
    assert "as it is stored" in only(report, "tokenizer-differs").message and not report.passed


@pytest.mark.parametrize("kind", KINDS)
def test_a_tokenizer_that_transformers_saved_again_passes(pair, kind):
    checkpoint, reference = pair(kind=kind)
    transformers.AutoTokenizer.from_pretrained(reference).save_pretrained(checkpoint)
    assert not codes_of(report := audit([checkpoint, reference])) | codes_of(report, "warning")


def test_truncation_is_a_warning_without_a_reference(pair):
    folders = pair(shared=[Edit(FAST, ("truncation",), TRUNCATION)])
    for report in (weighbridge.audit(folders[0]), audit(folders)):
        assert report.passed and only(report, "tokenizer-length-fixed").found == "512 tokens"


def test_a_changed_sentencepiece_model_fails_beside_a_sound_tokenizer_json(pair):
    report = audit(pair(Edit("tokenizer.model", (), "cut"), shared=[Edit("tokenizer.model", (), "whole")]))
    assert only(report, "tokenizer-differs").file == "tokenizer.model" and not report.passed


@pytest.mark.parametrize(
    ("wanted", "found"),
    [
        ("{% if think is false %}<no>{% endif %}", ""),
        (
            "{% if messages[-1].role == 'judge' %}A{% endif %}",
            "{% if messages[-1].role == 'judge' %}B{% endif %}",
        ),
        ("{{ strftime_now('%d %b') }}", "{{ strftime_now('%b %d') }}"),
        ("{% for m in messages %}{{ m.tool_calls | default(0) | tojson }}{% endfor %}", "0" * 4),
    ],
)
def test_a_branch_that_plain_chats_never_reach_is_compared(wanted, found):
    sides = (TokenizerFiles({JINJA: (TEMPLATE + text).encode()}, {}) for text in (found, wanted))
    assert [finding.code for finding in compare_tokenizers(*sides)] == ["template-differs"]


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ 'a' * 10**10 }}", "memory"),
        ("{% for _ in range(99999) %}{{ 'a' * 9999 }}{% endfor %}", "output"),
        ("{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}", "time"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_is_held_to_the_sandbox_and_its_limits(template, words):
    sides = (TokenizerFiles({JINJA: text.encode()}, {}) for text in (template, TEMPLATE))
    (finding,) = compare_tokenizers(*sides)
    assert finding.severity == "error" and words in finding.found


@pytest.mark.parametrize(
    ("edit", "codes"),
    [
        (Edit(SETTINGS, ("padding_side",), "left"), set()),
        (Edit("own.py", (), lambda old: old + b"  # a comment\n"), set()),
        (Edit("own.py", (), lambda old: old + b"\nLIMIT = 2\n"), {"code-changed"}),
        (Edit(SETTINGS, ("split_digits",), False), {"tokenizer-uncompared"}),
        (Edit("own.tiktoken", (), "b"), {"tokenizer-uncompared"}),
    ],
)
def test_own_code_is_never_run_and_all_that_it_may_read_must_stay(pair, tmp_path, edit, codes):
    code = Edit("own.py", (), f"open({str(tmp_path / 'ran')!r}, 'w')")
    shared = [OWN_CODE, code, Edit(SETTINGS, ("split_digits",), True), Edit("own.tiktoken", (), "a")]
    assert codes_of(audit(pair(edit, shared=shared))) == codes
    assert not (tmp_path / "ran").exists()


def test_files_may_be_given_as_their_contents(pair):
    folder, _ = pair()
    stored = {path.name: path for path in folder.iterdir()}
    document = json.loads(stored[FAST].read_text()) | {"post_processor": None}
    rebuilt = {SETTINGS: stored[SETTINGS].read_bytes(), FAST: json.dumps(document).encode()}
    (finding,) = compare_tokenizers(TokenizerFiles(rebuilt, {}), TokenizerFiles(stored, {}))
    assert (finding.code, finding.file) == ("tokenizer-differs", FAST)


def test_files_that_are_the_same_are_never_loaded(pair, tmp_path):
    checkpoint, reference = pair(Edit(FAST, (), lambda old: json.dumps(json.loads(old), sort_keys=True)))
    script = """import sys, weighbridge
assert weighbridge.convert(sys.argv[1], sys.argv[3], "dense", dtype="float32").passed
assert weighbridge.verify(sys.argv[3], sys.argv[2], checks="audit,weights").passed
assert not {"transformers", "tokenizers", "torch"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", script, checkpoint, reference, tmp_path / "out"], check=True)

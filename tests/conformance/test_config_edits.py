"""Configs with one setting lost or retyped: in the audit and in the servers. `-s` prints the counts."""

import json
import os
import re
import shutil

import pytest

from tests.conformance import corpus, record_servers
from tests.conformance.agreement import assert_agreement
from tests.conformance.sample import IS_WHOLE
from tests.support.edits import LOST, Edit

pytestmark = pytest.mark.conformance

MODELS = ["llama", "deepseek_v3"]
if IS_WHOLE:
    MODELS += ["qwen3_moe", "gemma3_text", "gpt2", "phi3", "gpt_oss", "glm4_moe", "qwen2_5_vl", "minimax_m2"]
# Without these, the loader builds a model of billions of weights.
_LARGE = (
    "hidden_size",
    "vocab_size",
    "intermediate_size",
    "layers",
    "experts",
    "n_embd",
    "n_layer",
    "_config",
)


def slips(section, root=()):
    for key, value in section.items():
        values = [] if key.endswith(_LARGE) else [LOST, None]
        match value:
            case dict():
                yield from slips(value, (*root, key))
            case str():
                values += [f"{value}x", *(["relu"] if "act" in key else [])]
            case bool() | float():
                values.append(json.dumps(value))
            case int():
                values.append(float(value))
            case [str(first), *others]:
                values += [[f"{first}x", *others], others]
        yield from (Edit("config.json", (*root, key), other) for other in values if other is not value)


def test_the_audit_agrees_on_each_edit(tmp_path):
    folders = []
    for model in MODELS:
        source = corpus.source_of(model, tmp_path)
        for edit in slips(json.loads((source / "config.json").read_text())):
            folders.append(tmp_path / re.sub(r'[]["]', "", f"{model}+{edit}"))  # vLLM globs in it
            edit.apply(shutil.copytree(source, folders[-1], copy_function=os.link))
    assert_agreement("vllm", "h100", folders)


def test_the_audit_agrees_with_sglang_on_the_class(tmp_path):
    folders = [
        corpus.source_of(model, tmp_path) for model in ("qwen3", "mixtral", "gpt_neox", "bloom", "falcon")
    ]
    for index, classes in enumerate([LOST, "Qwen3ForCausalLM", ["FSDPQwen3ForCausalLM"], ["Qwen3Model"]]):
        folders.append(shutil.copytree(folders[0], tmp_path / f"classes-{index}", copy_function=os.link))
        Edit("config.json", ("architectures",), classes).apply(folders[-1])
    assert_agreement("sglang", "h100", folders, "--class-only")


def test_the_recorded_models_are_those_of_the_real_servers():
    assert record_servers.FILE.read_text() == record_servers.table(), (
        "python -m tests.conformance.record_servers"
    )

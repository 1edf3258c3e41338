"""Repeated `--include`, `--exclude` and `--scheme`."""

import re

import pytest
import torch
import transformers

import weighbridge
from tests.support.checkpoints import contents, dense_llama, schemes_of, stored_bytes
from tests.support.models import relative_error, save_model, some_tokens
from weighbridge import RefusedError, WeighbridgeError
from weighbridge.verifiers.model.text import BUILT_IN_TEXT

CT = "compressed-tensors"
W4, W8 = "w4a16-g32", "w8a16-g32"


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return dense_llama(tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("real"), "qwen2", tokenizer=True, intermediate_size=128)


def planned(source, to=CT, **options):
    report = weighbridge.convert(source, source.parent / "unwritten", to, dry_run=True, **options)
    return {layer.module: layer.scheme for layer in report.check("plan").layers}


def kinds(schemes):
    return {name.rpartition(".")[2]: scheme for name, scheme in schemes.items()}


def test_every_repeated_exclude_protects_its_layers(cli, dense, tmp_path):
    flags = ["--to", CT, "--scheme", W4, "--exclude", "down_proj", "--exclude", "re:.*o_proj$"]
    assert cli("convert", dense, tmp_path / "cli", *flags)[0] == 0
    assert kinds(schemes_of(tmp_path / "cli")).keys() == {
        "q_proj",
        "k_proj",
        "v_proj",
        "gate_proj",
        "up_proj",
    }
    weighbridge.convert(dense, tmp_path / "python", CT, scheme=W4, exclude=["down_proj", "re:.*o_proj$"])
    assert contents(tmp_path / "python") == contents(tmp_path / "cli")


def test_includes_add_up_and_keep_their_own_flags_and_groups(dense):
    found = planned(dense, scheme=W4, include=["(?i)DOWN", re.compile(r"(o)_pr\1j")])
    assert kinds(found).keys() == {"down_proj", "o_proj"}


def test_a_prefixed_pattern_means_what_it_does_to_compressed_tensors(dense):
    from compressed_tensors.utils.match import match_name

    everything = planned(dense, scheme=W4)
    for pattern in ("re:.*mlp.*", r"re:model\.layers\.1", "re:.*down_proj$"):
        wanted = {name for name in everything if match_name(name, pattern)}
        assert planned(dense, scheme=W4, include=pattern).keys() == wanted


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"scheme": W4, "exclude": ["down_proj", "typo"]}, "--exclude 'typo' matches no matrix"),
        ({"scheme": W4, "exclude": "re:down_proj"}, r"begin it with \.\*"),
        ({"scheme": W4, "include": []}, "empty list"),
        ({"scheme": W4, "include": [3]}, "takes a regular expression"),
        ({"scheme": [W4, W8]}, "both for all layers"),
        ({"scheme": {"mlp": W4}}, "or a list like"),
        ({"scheme": [W4, f"{W8}=mlp"]}, "PATTERN=SCHEME"),
        ({"scheme": [W4, f"={W8}"]}, "no pattern"),
        ({"scheme": [W4, f"(={W8}"]}, "not a regular expression"),
        ({"scheme": [W4, f"typo={W8}"]}, "--scheme 'typo' matches no matrix"),
        ({"scheme": [f"mlp={W4}", f"down_proj={W8}"]}, "narrower pattern first"),
        ({"scheme": [W4, f"down_proj={W8}"], "exclude": "mlp"}, "gets no layer"),
        ({"scheme": [W4, f"down_proj={W8}"], "include": "attn"}, "gets no layer"),
        ({"scheme": [W4, f"proj={W8}"]}, "the patterns take them all"),
        ({"scheme": [W4, f"v_proj={W8}"]}, "run the two as one layer"),
        ({"scheme": [W4, f"v_proj={W8}"], "runtime": "vllm"}, "vllm would not run this"),
        ({"scheme": [f"{W4}-asym", "down_proj=w4a16-g64-asym"], "to": "awq"}, "the whole model"),
    ],
)
def test_an_unclear_choice_is_refused(dense, options, cause):
    with pytest.raises(WeighbridgeError, match=cause):
        planned(dense, **options)


def test_the_first_pattern_wins_and_the_plain_scheme_takes_the_rest(dense):
    found = kinds(planned(dense, scheme=[f"(?=down)={W8}", W4, "mlp=w4a16-g64"]))
    assert (found["down_proj"], found["up_proj"], found["q_proj"]) == ("int8-g32", "int4-g64", "int4-g32")
    assert kinds(planned(dense, scheme=f"down_proj={W8}")) == {"down_proj": "int8-g32"}


def test_one_pass_gives_the_bytes_of_two(cli, dense, tmp_path):
    assert cli("convert", dense, tmp_path / "one", "--to", CT, "--scheme", W4, "--scheme", "mlp=fp8")[0] == 0
    weighbridge.convert(dense, tmp_path / "half", CT, scheme=W4, exclude="mlp")
    weighbridge.convert(tmp_path / "half", tmp_path / "two", CT, scheme="fp8", include="mlp")
    assert stored_bytes(tmp_path / "one") == stored_bytes(tmp_path / "two")


@pytest.mark.parametrize(
    "options",
    [
        {"scheme": [W4, f"down_proj={W8}", "lm_head=w8a16-channel", "o_proj=fp8a16"]},
        {"scheme": [W4, f"v_proj={W8}"], "runtime": "transformers", "calibration": BUILT_IN_TEXT},
    ],
)
def test_transformers_computes_what_a_mixed_model_holds(real, tmp_path, options):
    tokens = {"calibration_tokens": 256} if "calibration" in options else {}
    assert weighbridge.convert(real, tmp_path / "out", CT, **options, **tokens).passed
    assert len(set(schemes_of(tmp_path / "out").values())) == len(options["scheme"])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.bfloat16)
    ours = weighbridge.load_model(tmp_path / "out", device="cpu", dtype="float32")
    with torch.no_grad():
        assert relative_error(theirs(some_tokens()).logits.float(), ours(some_tokens()).logits) < 0.03


def test_stacked_experts_take_a_scheme_of_their_own(tmp_path):
    source = save_model(tmp_path / "moe", "mixtral")
    found = planned(source, scheme=[W8, f"experts={W4}"])
    assert {("experts" in name, scheme) for name, scheme in found.items()} == {
        (True, "int4-g32"),
        (False, "int8-g32"),
    }
    with pytest.raises(RefusedError, match="as one layer"):
        planned(source, scheme=[W8, rf"experts\.0\.={W4}"])


@pytest.mark.parametrize(
    ("to", "asked", "named"),
    [
        (CT, "w4a16", W4),
        ("awq", "w4a16-g128-asym", f"{W4}-asym"),
        ("humming", "w8a16-g128", W8),
        (CT, "w8a8-g64", "w8a8-g32"),
    ],
)
def test_a_group_size_that_does_not_divide_names_one_that_fits_every_layer(tmp_path, to, asked, named):
    source = dense_llama(tmp_path / "odd", layers=1, hidden=192, inner=160)
    with pytest.raises(RefusedError, match=f"--scheme {named} fits"):
        planned(source, to, scheme=asked)
    assert len(planned(source, to, scheme=named)) == 7

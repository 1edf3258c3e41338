"""The built-in policy for new codes, the advice that leads to it, and baselines."""

import json
import os
import re
import shutil
import subprocess

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModel, PreTrainedTokenizerFast

import weighbridge
from scripts.tiny_models import save_tiny_model
from tests.support.models import save_model
from tests.support.planting import codes_of, edited_json, only
from weighbridge.ir.findings import WeighbridgeError

CHECKS = "audit,weights,model"


def measure(folder, bits, name=None, against="dense", **options):
    report = folder / f"{name or f'w{bits}'}.json"
    options = {"max_tokens": 384} | options
    weighbridge.verify(folder / f"w{bits}", folder / against, checks=CHECKS, report=report, **options)
    return report


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """A dense model; `w2`, `w4` and `w8` made from it; and a report with the model check for each."""
    folder = tmp_path_factory.mktemp("quality")
    save_model(
        folder / "dense", tokenizer=True, hidden_size=128, intermediate_size=128, num_attention_heads=2
    )
    for bits in (2, 4, 8):
        scheme, report = f"w{bits}a16-g32", folder / f"convert{bits}.json"
        weighbridge.convert(folder / "dense", folder / f"w{bits}", "humming", scheme=scheme, report=report)
        measure(folder, bits)
    return folder


def gate(work, bits, report=None, **options):
    options = {"policy": "quantized"} | options
    return weighbridge.gate(report or work / f"w{bits}.json", work / f"w{bits}", **options)


def altered(work, bits, change):
    report = weighbridge.read_report(work / f"w{bits}.json")
    change(report)
    return report


def as_of_0_1_0(report):
    report.check("model").runs = None


def commands_in(text):
    """The arguments that a shell makes of each command."""
    script = 'weighbridge() { printf "%s\\0" "$@"; }; '
    lines = re.findall(r"`(weighbridge (?:verify|gate) .*?)`", text)
    outputs = (subprocess.check_output(["bash", "-c", script + line]) for line in lines)
    return [list(map(os.fsdecode, output.split(b"\0")[:-1])) for output in outputs]


def test_the_policy_passes_sound_codes_and_fails_useless_ones(work):
    assert gate(work, 8).findings == gate(work, 4).findings == []
    assert "check-failed" in codes_of(gate(work, 2))
    assert codes_of(gate(work, 4, work / "convert4.json")) == {"check-missing"}


@pytest.mark.parametrize(
    ("scheme", "limit"),
    [
        ("int8-channel a:int8-token-dynamic", 0.1),
        ("fp8e4m3-channel", 0.1),
        ("int6-g64", 0.25),
        ("nvfp4", 0.7),
        ("int4-g64-asym", 0.7),
        ("codebook3-g128-rotor", 1.0),
    ],
)
def test_the_narrowest_codes_pick_the_limit(work, scheme, limit):
    report = weighbridge.read_report(work / "w8.json")
    report.check("weights").layers[3].scheme = scheme
    report.check("model").figures["kl"] = limit
    assert gate(work, 8, report).passed
    report.check("model").figures["kl"] = limit * 1.01
    assert only(gate(work, 8, report), "figure-past-limit").expected == f"at most {limit:g}"


def test_codes_that_a_format_widened_keep_the_limit_of_their_quantizer(work):
    def change(report):
        report.check("weights").layers[3].figures["chosen_bits"] = 4
        report.check("model").figures["kl"] = 0.8

    assert only(gate(work, 8, altered(work, 8, change)), "figure-past-limit").expected == "at most 0.7"


def test_limits_add_up_and_codes_without_a_table_fail(work):
    policy = {"min_fidelity": "lossy", "limits_by_bits": {8: {"model": {"kl": {"max": 1}}}}}
    assert gate(work, 8, policy=policy).passed
    assert codes_of(gate(work, 4, policy=policy)) == {"scheme-unlimited"}
    policy["limits"] = {"model": {"kl": {"max": 1e-9}}}
    assert codes_of(gate(work, 8, policy=policy)) == {"figure-past-limit"}


def test_a_reference_with_the_same_codes_is_said_to_measure_nothing(work, tmp_path):
    weighbridge.convert(work / "w2", tmp_path / "model", "compressed-tensors")
    report = weighbridge.verify(tmp_path / "model", work / "w2", checks=CHECKS, max_tokens=32)
    assert codes_of(weighbridge.gate(report, policy="quantized"), "warning") == {"quality-unmeasured"}


def test_a_model_check_that_shows_little_is_said_to(work, tmp_path):
    short = weighbridge.verify(work / "w4", work / "dense", checks=CHECKS, max_tokens=32)
    assert "under 100 tokens" in only(gate(work, 4, short), "quality-unmeasured").message
    strict = {"min_fidelity": "lossy", "fail_on_warnings": True, "limits_by_bits": {4: {"model": {}}}}
    assert codes_of(gate(work, 4, short, policy=strict)) == {"quality-unmeasured"}
    for name in ("dense", "w4"):
        shutil.copytree(work / name, tmp_path / name, ignore=shutil.ignore_patterns("tokenizer*"))
    blind = weighbridge.verify(tmp_path / "w4", tmp_path / "dense", checks=CHECKS, max_tokens=128)
    assert "random tokens" in only(weighbridge.gate(blind, policy="quantized"), "quality-unmeasured").message


def test_codes_that_the_reference_has_too_do_not_loosen_the_limit(work):
    def change(report):
        layer = report.check("weights").layers[3]
        layer.scheme, layer.fidelity = "int2-g32", weighbridge.Fidelity.EXACT
        report.check("model").figures["kl"] = 0.2

    assert codes_of(gate(work, 8, altered(work, 8, change))) == {"figure-past-limit"}


def test_the_printed_policy_is_the_built_in_one(cli, work, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, text, _ = cli("gate", "--print-policy", "quantized")
    (tmp_path / "mine.toml").write_text(text)
    report = altered(work, 8, lambda report: report.check("model").figures.update(kl=0.2))
    (tmp_path / "quantized").mkdir()
    assert code == 0 and gate(work, 8, report, policy="mine.toml") == gate(work, 8, report)
    assert cli("gate", "--print-policy", "quantised")[0] == 2
    with pytest.raises(WeighbridgeError, match="built-in policies are: quantized"):
        gate(work, 8, policy="quantised")


def test_a_policy_file_named_like_the_built_in_one_is_still_read(work, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "quantized").write_text('min_fidelity = "exact"')
    assert codes_of(gate(work, 8)) == {"fidelity-too-low"}


@pytest.mark.parametrize(
    ("name", "source"), [("-it's $a `b` *", "dense"), ("tab\tcafé", "w8")], ids=["dense", "w8"]
)
def test_the_commands_that_convert_and_the_gate_name_run_as_printed(
    cli, work, tmp_path, monkeypatch, name, source
):
    monkeypatch.chdir(tmp_path)
    options = ("--to", "humming", "--scheme", "w4a16-g32", "--report", "convert.json")
    code, converted, _ = cli("convert", work / source, f"./{name}", *options)
    assert code == 0 and "was not measured" in converted and "quality-doubtful" not in converted
    code, gated, _ = cli("gate", "convert.json", f"--checkpoint={name}")
    verify, gating = commands_in(gated)
    assert code == 1 and [words[0] for words in commands_in(converted)] == ["verify", "gate"]
    assert cli(*verify)[0] == cli(*gating)[0] == cli(*commands_in(converted)[1])[0] == 0
    # Once the model is measured, only the policy is missing.
    (again,) = commands_in(cli(*gating[:-2])[1])
    assert again == gating


def test_the_advice_replaces_a_report_that_lies_in_the_release(cli, work, tmp_path):
    model = shutil.copytree(work / "w4", tmp_path / "model")
    shutil.copy(work / "convert4.json", model / "report.json")
    for words in commands_in(cli("gate", model)[1]):
        assert cli(*words)[0] == 0
    assert cli("gate", model, "--policy", "quantized")[0] == 0


def test_convert_warns_of_codes_that_foretell_a_useless_model(work, tmp_path):
    reports = {bits: weighbridge.read_report(work / f"convert{bits}.json") for bits in (2, 4, 8)}
    assert [bits for bits in reports if "quality-doubtful" in codes_of(reports[bits], "warning")] == [2]
    assert all(report.passed and only(report, "quality-unmeasured") for report in reports.values())
    planned = weighbridge.convert(
        work / "dense", tmp_path / "out", "humming", scheme="w2a16-g32", dry_run=True
    )
    assert only(planned, "quality-doubtful").found.startswith("2 bits")
    coarse = weighbridge.convert(work / "dense", tmp_path / "w3", "humming", scheme="w3a16-channel")
    assert only(coarse, "quality-doubtful").found.startswith("a relative error")
    exact = weighbridge.convert(work / "w2", tmp_path / "out", "compressed-tensors")
    assert not [finding for finding in exact.findings if finding.code.startswith("quality")]


def test_a_worse_release_fails_and_shows_what_moved(cli, work):
    options = ("--checkpoint", work / "w4", "--policy", "quantized", "--baseline", work / "w8.json")
    code, out, _ = cli("gate", work / "w4.json", *options)
    assert code == 1 and "[baseline-regression]" in out
    assert re.search(r"^model.kl .* worse$", out, re.MULTILINE) and "(int8-g32 to int4-g32)" in out
    better = gate(work, 8, baseline=work / "w4.json")
    assert better.findings == [] and better.moves[0].verdict == "better"
    same = gate(work, 4, baseline=work / "w4.json")
    assert same.passed and codes_of(same, "warning") == {"baseline-is-checkpoint"}


def with_runs(work, runs):
    def change(report):
        check = report.check("model")
        check.runs.kl = check.runs.top1_agreement = check.runs.log_perplexity_ratio = runs
        check.figures["kl"] = sum(runs) / len(runs)

    return altered(work, 4, change)


def test_a_ruined_passage_does_not_pass_for_noise(work):
    then = [0.1 + 0.01 * (run % 5) for run in range(32)]
    result = gate(work, 4, with_runs(work, [8.0, *then[1:]]), baseline=with_runs(work, then))
    assert codes_of(result) == {"baseline-regression"}


@pytest.mark.parametrize(("errors", "verdict"), [(2.9, "within noise"), (3.1, "worse")])
def test_the_noise_is_three_standard_errors_of_the_paired_runs(work, errors, verdict):
    # Ten differences of 0.003 either way have a standard error of 0.001, however much the passages differ.
    then = [0.05 * run for run in range(10)]
    now = [kl + errors * 0.001 + 0.003 * (-1) ** run for run, kl in enumerate(then)]
    result = gate(work, 4, with_runs(work, now), baseline=with_runs(work, then))
    assert (result.moves[0].verdict, result.passed) == (verdict, verdict != "worse")


def test_a_report_of_0_1_0_serves_as_a_coarser_baseline(work):
    worse = gate(work, 4, baseline=altered(work, 8, as_of_0_1_0))
    assert codes_of(worse) == {"baseline-regression"}
    assert [move.verdict for move in worse.moves[:3]] == ["worse", "worse", "not judged"]
    better = gate(work, 8, baseline=altered(work, 4, as_of_0_1_0))
    assert better.passed and codes_of(better, "warning") == {"baseline-approximate"}


def test_a_baseline_that_is_not_comparable_never_passes(work, tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(reversed(__doc__.split())) * 400)
    other_text = weighbridge.read_report(measure(work, 4, "text", text=tmp_path / "text.txt"))
    old_other_text = other_text.model_copy(deep=True)
    as_of_0_1_0(old_other_text)
    for reason, baseline in (
        ("other text", other_text),
        ("other text, as reference_perplexity shows", old_other_text),
        ("number of tokens", measure(work, 4, "short", max_tokens=64)),
        ("another reference", measure(work, 4, "other", against="w8", allow_lossy=True)),
        ("it has no model check", work / "convert4.json"),
        ("its own model check failed", work / "w2.json"),
        (
            "own weights check",
            altered(work, 4, lambda old: setattr(old.check("weights"), "status", "failed")),
        ),
        ("not finite", altered(work, 4, lambda report: report.check("model").figures.update(kl=None))),
        ("no reference", altered(work, 4, lambda report: setattr(report, "reference", None))),
    ):
        result = gate(work, 8, baseline=baseline)
        assert reason in only(result, "baseline-incomparable").message and not (result.passed or result.moves)
    lossy = {"policy": {"min_fidelity": "lossy"}, "baseline": work / "convert4.json"}
    assert codes_of(gate(work, 8, work / "convert8.json", **lossy)) == {"baseline-incomparable"}


def test_the_reference_may_have_moved_and_the_baseline_may_be_a_release(work, tmp_path):
    last = shutil.copytree(work / "w4", tmp_path / "last")
    shutil.copy(work / "w4.json", last)
    with edited_json(last, "w4.json") as report:
        report["reference"]["path"] = "elsewhere"
        report["reference"]["files"] |= {"pytorch_model.bin": "0" * 64, "README.md": "1" * 64}
    assert gate(work, 8, baseline=last).findings == []


def test_exact_conversions_need_no_model_check_to_be_compared(work, tmp_path):
    last = weighbridge.convert(work / "w4", tmp_path / "last", "compressed-tensors")
    now = weighbridge.convert(work / "w4", tmp_path / "now", "compressed-tensors", max_shard_size=50_000)
    assert weighbridge.gate(now, baseline=last).findings == []


def test_a_coarser_kv_cache_is_a_worse_release_though_the_weights_are_the_same(work, tmp_path):
    reports = {}
    for bits in (4, 3):
        unmeasured = weighbridge.convert(work / "dense", tmp_path / f"kv{bits}", "turboquant", kv_bits=bits)
        reports[bits] = weighbridge.verify(tmp_path / f"kv{bits}", work / "dense", checks="audit,weights,kv")
    worse = weighbridge.gate(reports[3], baseline=reports[4])
    assert not worse.passed and (worse.moves[0].figure, worse.moves[0].verdict) == ("kv.kl", "worse")
    assert weighbridge.gate(reports[4], baseline=reports[3]).findings == []
    result = weighbridge.gate(unmeasured, baseline=reports[4])
    assert "the report has no kv check" in only(result, "baseline-incomparable").message


def test_an_audit_of_several_checkpoints_is_neither_report_nor_baseline(work):
    several = weighbridge.audit([work / "w4", work / "w8"])
    for options in ({"report": several}, {"baseline": several}):
        with pytest.raises(WeighbridgeError, match="several checkpoints"):
            gate(work, 4, **options)


def test_runs_of_unlike_lengths_are_no_report(work, tmp_path):
    report = json.loads((work / "w4.json").read_text())
    next(check for check in report["checks"] if check["name"] == "model")["runs"]["kl"].pop()
    (tmp_path / "last.json").write_text(json.dumps(report))
    with pytest.raises(WeighbridgeError, match="differ in length"):
        gate(work, 4, baseline=tmp_path / "last.json")


def test_new_codes_against_a_quantized_reference_are_said_to_measure_nothing(work):
    report = altered(work, 8, lambda report: setattr(report.reference, "format", "gptq"))
    assert "quantized too" in only(gate(work, 8, report), "quality-unmeasured").message


def test_a_tokenizer_that_cannot_read_the_text_counts_as_none(work, tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    for name in ("dense", "w8"):
        shutil.copytree(work / name, tmp_path / name, ignore=shutil.ignore_patterns("tokenizer*"))
        PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / name)
    blind = weighbridge.verify(tmp_path / "w8", tmp_path / "dense", checks=CHECKS, max_tokens=128)
    assert "random tokens" in only(weighbridge.gate(blind, policy="quantized"), "quality-unmeasured").message
    assert "random tokens" in (text := weighbridge.card(blind)) and "Perplexity" not in text


def test_the_advice_for_a_missing_check_names_it(work, tmp_path):
    report = weighbridge.convert(work / "w4", tmp_path / "model", "compressed-tensors")
    fix = only(weighbridge.gate(report, policy="quantized"), "check-missing").fix
    assert f"--checks {CHECKS} " in fix


def test_a_reference_in_a_format_that_may_be_dense_is_judged_by_its_codes(work, tmp_path):
    for name, scheme in (("dense", None), ("codes", "w4a16-g32")):
        reference, model = tmp_path / name, tmp_path / f"{name}-w8"
        weighbridge.convert(work / "dense", reference, "mlx", scheme=scheme)
        weighbridge.convert(reference, model, "humming", scheme="w8a16-g128", allow_lossy=True)
        report = weighbridge.verify(model, reference, checks=CHECKS, max_tokens=128, allow_lossy=True)
        warnings = codes_of(weighbridge.gate(report, policy="quantized"), "warning")
        assert warnings == ({"quality-unmeasured"} if scheme else set())


def test_a_kv_cache_that_was_not_measured_is_not_called_lossless(work, tmp_path):
    weighbridge.convert(work / "dense", tmp_path / "model", "turboquant", kv_bits=2)
    for checks, is_measured in ((CHECKS, False), (f"{CHECKS},kv", True)):
        saved = tmp_path / "model" / "report.json"
        weighbridge.verify(tmp_path / "model", work / "dense", checks=checks, max_tokens=128, report=saved)
        findings = weighbridge.gate(tmp_path / "model", policy="quantized").findings
        assert any("KV cache was not measured" in finding.message for finding in findings) != is_measured
        assert ("costs was not measured" in weighbridge.card(saved)) != is_measured


@pytest.mark.parametrize("scheme", ["w3a16-g32", "w3a16-g32-asym"])
def test_codes_that_are_stored_wider_keep_their_limit(work, tmp_path, scheme):
    weighbridge.convert(work / "dense", tmp_path / "w3", "compressed-tensors", scheme=scheme)
    assert weighbridge.convert(tmp_path / "w3", tmp_path / "wide", "awq").fidelity == "exact"
    report = weighbridge.verify(tmp_path / "wide", work / "dense", checks=CHECKS, max_tokens=128)
    new = [layer for layer in report.check("weights").layers if layer.fidelity == "lossy"]
    assert {(layer.scheme[:4], layer.figures["chosen_bits"]) for layer in new} == {("int4", 3)}
    assert not any("chosen_bits" in layer.figures for layer in altered(work, 4, id).check("weights").layers)


@pytest.mark.parametrize("model_type", ["bert", "t5"])
def test_a_model_that_generates_no_text_gets_advice_that_leads_somewhere(tmp_path, model_type):
    source, model, saved = tmp_path / "source", tmp_path / "model", tmp_path / "report.json"
    save_tiny_model(model_type, source)
    if model_type == "bert":
        AutoModel.from_pretrained(source).save_pretrained(source)
    report = weighbridge.convert(source, model, "compressed-tensors", scheme="w8a16-g32")
    assert "weights.relative_error" in only(report, "quality-unmeasured").fix
    with pytest.raises(WeighbridgeError, match="only decoder-only models"):
        weighbridge.verify(model, source, checks=CHECKS, report=saved)
    assert "relative_error" in only(weighbridge.gate(saved, model, policy="quantized"), "check-missing").fix
    policy = {"min_fidelity": "lossy", "limits": {"weights": {"relative_error": {"max": 0.02}}}}
    assert weighbridge.gate(weighbridge.verify(model, source), policy=policy).passed


def test_a_known_limit_of_transformers_fails_only_those_who_serve_with_it(tmp_path):
    source, model = save_tiny_model("qwen3_moe", tmp_path / "source"), tmp_path / "model"
    weighbridge.convert(source, model, runtime="vllm", scheme=["w4a16-g64", r"layers\.[01]\.=w8a16-g64"])
    for runtime in ("vllm", "transformers"):
        report = weighbridge.verify(model, source, checks=CHECKS, runtime=runtime, max_tokens=64)
        assert (report.check("model").status == "passed") == (runtime == "vllm"), report.findings

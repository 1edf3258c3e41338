"""Compares the audit's verdicts with a real loader's."""

import re
from collections import Counter
from pathlib import Path

import weighbridge
from tests.conformance import loaders

_AFTER_THE_LOAD = "the fault shows only after the load, which a CPU cannot run"
# Where the audit fails what the loader takes, by the name of the case, and why the audit is right.
EXPECTED_ALARMS = {
    "vllm": {
        r"compressed-tensors\+mxfp[48]a16": "the kernel quantizes the activations too, unasked",
        r"experts\+gptq\+w[48]a16-channel": f"Humming takes group size -1 for a size: {_AFTER_THE_LOAD}",
        r"\+awq\+w4a16-g16": f"the AWQ kernel needs groups of 32: {_AFTER_THE_LOAD}",
        r":architectures=(lost|null|)$": "it loads an embedding model",
        r":hidden_act=|rope_type=|_heads?=lost": "it passes over the setting, and computes something else",
        r":(head_dim|sliding_window|use_bidir\w+|vision_config.rope\S+)=": "transformers rejects it",
    },
    "sglang": {
        r"experts\+compressed-tensors\+fp8(-static)?$": f"an A100 has no FP8 for experts: {_AFTER_THE_LOAD}",
        r"\+fp8\+mxfp8": "it reads these scales under another name, and the dispatch compares only codes",
        r"experts\+humming\+.*asym": "the experts' loader refuses zero points, after the dispatch",
        r"\+router": "the model classes build a dense router, and the dispatch builds none",
        r"\+hadamard": "the loader takes the codes and leaves out their rotation",
        r"compressed-tensors\+w4a16-g(16|256)": f"Marlin has no such groups: {_AFTER_THE_LOAD}",
    },
    "humming": {
        r"\+fp8\+fp8-block": "the rules do not list this format, and the library reads this scheme of it",
        r"\+hadamard": "the loader takes the codes and leaves out their rotation",
        r"\+router": f"the kernel needs a multiple of 8 rows: {_AFTER_THE_LOAD}",
    },
}
# The false passes that the manual admits to.
KNOWN_GAPS = (r"qwen2_5_vl\+config.json:(text_config.model_type=null|vision_config.hidden_act=relu)",)


def assert_agreement(runtime, gpu, folders, *options):
    """No new false pass, and no false alarm without its reason. Prints the counts that the manual gives."""
    counts, wrong = Counter(), []
    for answer in loaders.ask(runtime, folders, "--gpu", gpu, *options):
        name = Path(answer["folder"]).name
        report = weighbridge.audit(answer["folder"], runtime=runtime, gpu=gpu, headers_only=True, workers=1)
        if report.passed == answer["loads"]:
            counts["both pass" if report.passed else "both refuse"] += 1
        elif report.passed and any(re.fullmatch(pattern, name) for pattern in KNOWN_GAPS):
            counts["known false pass"] += 1
        elif report.passed:
            wrong.append(f"false pass: {name}: {answer.get('error') or answer}")
        elif any(re.search(pattern, name) for pattern in EXPECTED_ALARMS[runtime]):
            counts["alarm with a reason"] += 1
        else:
            wrong.append(f"false alarm: {name}: {report.findings[0]}")
    print(f"\n{runtime} as {gpu}: {dict(counts)}")
    assert not wrong, "\n".join(wrong)
    assert counts["both pass"] > len(folders) / 4

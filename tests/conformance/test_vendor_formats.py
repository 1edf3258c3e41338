"""What we write as `fp8` and `mxfp4`, in real vLLM's load. The audit must foresee what it refuses."""

import pytest

import weighbridge
from scripts.tiny_models import save_tiny_model
from tests.conformance.loaders import ask
from tests.conformance.published import as_published

pytestmark = pytest.mark.conformance

# vLLM fuses matrices only at the edges of blocks.
WIDE = {"head_dim": 128}
LATENT = {"q_lora_rank": 128, "kv_lora_rank": 128}
V4 = {"head_dim": 512, "q_lora_rank": 128, "o_lora_rank": 128, "num_hidden_layers": 1}
V4 |= {"layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"]}
MODELS = {
    "llama": WIDE,
    "qwen3": {},
    "qwen3_moe": WIDE,
    "mixtral": WIDE,
    "deepseek_v3": LATENT,
    "deepseek_v4": V4,
    "gemma4_text": WIDE | {"global_head_dim": 128, "moe_intermediate_size": 128},
    "llama4_text": WIDE,
    "mistral4": LATENT,
    "qwen3_vl_moe": {},
    "gpt_oss": {},
}
BLOCKS = (
    "llama",
    "qwen3_moe",
    "mixtral",
    "deepseek_v3",
    "deepseek_v4",
    "gemma4_text",
    "llama4_text",
    "mistral4",
)
LOADS = [
    *((model, "fp8", "fp8-block", None) for model in BLOCKS),
    *(
        (model, "fp8", scheme, None)
        for model in ("llama", "qwen3_moe")
        for scheme in ("fp8a16-tensor", "mxfp8")
    ),
    ("qwen3_vl_moe", "fp8", "fp8-block", "experts"),
    ("gpt_oss", "mxfp4", "mxfp4", None),
]
REFUSED = [
    ("qwen3", "fp8", "fp8-block", None),
    ("gpt_oss", "fp8", "fp8-block", "experts"),
    ("gpt_oss", "mxfp4", "mxfp4", r"layers\.[123]\..*experts"),
    ("gpt_oss", "compressed-tensors", "mxfp4a16", "experts"),
    ("gpt_oss", "compressed-tensors", "w4a16-g32", "experts"),
    ("gpt_oss", "humming", "w4a16-g32", "experts"),
]


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    root, folders = tmp_path_factory.mktemp("vendors"), {}
    for model, settings in MODELS.items():
        as_published(save_tiny_model(model, root / model, **settings))
    for number, case in enumerate((*LOADS, *REFUSED)):
        model, to, scheme, include = case
        folders[case] = root / str(number)
        weighbridge.convert(root / model, folders[case], to, scheme=scheme, include=include, verify=False)
    return dict(zip(folders, ask("vllm", folders.values()), strict=True))


@pytest.mark.parametrize("case", LOADS + REFUSED, ids=lambda case: "-".join(case[:3]))
def test_vllm_loads_what_the_audit_passes(answers, case):
    answer = answers[case]
    loads = answer["loads"] and not answer["unwritten"] and not answer["unread"]
    assert loads == (case in LOADS), answer
    report = weighbridge.audit(answer["folder"], runtime="vllm")
    assert report.passed == loads, [
        str(finding) for finding in report.findings if finding.severity == "error"
    ]

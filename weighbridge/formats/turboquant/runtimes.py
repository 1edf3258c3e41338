"""Which models each library can run.

A library rejects some models itself. It accepts others, and then raises or computes the wrong thing.
"""

from collections.abc import Iterator
from dataclasses import replace

from weighbridge.formats.turboquant.fields import shown
from weighbridge.formats.turboquant.geometry import Geometry
from weighbridge.formats.turboquant.json_schemas import FUSED
from weighbridge.formats.turboquant.sidecar import Recipe
from weighbridge.ir.findings import Finding

_ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters", "rope_type")
# These rotate neighbouring channels together, where fused-turboquant pairs the two halves of a head.
_INTERLEAVED_ROPE = ("cohere", "cohere2", "glm", "glm4", "ernie4_5", "ernie4_5_moe", "helium")
_WHOLE_WIDTH_NORM = ("olmoe", "olmo2", "olmo3", "flex_olmo", "minimax_m2")
# With fused-turboquant's attention, these give other logits for the reason stated.
_OWN_STEPS = {
    "bitnet": "the norm on its attention's output",
    "diffllama": "its differential attention",
    "doge": "its dynamic mask",
    "hrm_text": "its attention gate",
    "nanochat": "its own norm and rotary embedding",
    "ministral3": "that its queries are scaled at long range",
    **dict.fromkeys(("hunyuan_v1_dense", "hunyuan_v1_moe", "lfm2"), "its query and key norms"),
}
# All that fused-turboquant uses of an attention module.
_USED_PARTS = {"q_proj", "k_proj", "v_proj", "o_proj", "out_proj", "q_norm", "k_norm"}
# These keep their logits under fused-turboquant's attention, but for the settings examined below.
_LLAMA_LIKE = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma", "olmo", "phimoe", "starcoder2"),
    *("granite", "granitemoe", "smollm3", "apertus", "arcee", "seed_oss", "solar_open"),
)
_LARGEST_SOUND_TURBOKV_HEAD = 128


def runtime_findings(geometry: Geometry, recipe: Recipe, file: str) -> list[Finding]:
    is_fused = recipe.kind is FUSED
    findings = list(_fused(geometry, recipe.bits) if is_fused else _turbokv(geometry, recipe.bits))
    if geometry.is_hybrid:
        findings.append(_raises(f"{recipe.kind.name}'s cache has no place for the state of a hybrid model"))
    if is_fused and not findings and geometry.model_type not in _LLAMA_LIKE:
        message = "fused-turboquant puts Llama's attention in place of the model's, which may not be the same"
        fix = "Compare a prompt's logits with and without patch_model, or use --sidecar turbokv."
        findings.append(Finding("runtime-unexamined", "warning", message, found=geometry.model_type, fix=fix))
    if geometry.multimodal:
        message = "the cache covers only the text decoder, which a causal-LM loader may be unable to load"
        findings.append(Finding("runtime-multimodal", "warning", message))
    return [replace(finding, file=file) for finding in findings]


def prevents_running(finding: Finding) -> bool:
    return finding.code in ("runtime-rejects", "runtime-raises", "runtime-miscomputes")


def _rejects(message: str, found: object = None) -> Finding:
    return Finding("runtime-rejects", "error", message, found=None if found is None else str(found))


def _raises(message: str) -> Finding:
    return Finding("runtime-raises", "warning", f"{message}, so generation raises")


def _miscomputes(cause: str) -> Finding:
    message = f"fused-turboquant accepts the model, but ignores {cause}, so its logits are wrong"
    return Finding("runtime-miscomputes", "warning", message)


def _fused(geometry: Geometry, bits: int) -> Iterator[Finding]:
    settings, size = geometry.settings, geometry.head_dim
    values = settings.values
    if geometry.head_dim_varies:
        yield _rejects("fused-turboquant needs one head size for all keys and values")
    if size & (size - 1):
        yield _rejects("fused-turboquant needs a head size that is a power of two", size)
    elif size * bits % 8:
        yield _rejects("fused-turboquant cannot pack so small a head into whole bytes", size)
    if geometry.query_heads % geometry.kv_heads:
        heads = f"{geometry.query_heads} and {geometry.kv_heads}"
        yield _rejects("fused-turboquant needs query heads that are a multiple of the KV heads", heads)
    if not geometry.eligible_layers:
        yield _rejects("fused-turboquant needs separate q_proj, k_proj, v_proj and o_proj, and finds none")
    if values.get("sliding_window") and values.get("use_sliding_window") is not False:
        window = settings.integer("sliding_window", least=-1)
        yield _rejects("fused-turboquant has no sliding window", window)
    elif geometry.model_type == "qwen2_moe":
        yield _rejects("fused-turboquant takes the window of 0 that this class reports for a sliding one")
    if settings.has("attn_logit_softcapping"):
        yield _rejects("fused-turboquant has no softcap on attention logits")
    positions = values.get("position_embedding_type")
    if not any(map(settings.has, _ROPE_KEYS)) and positions not in ("rope", "rotary"):
        yield _rejects("fused-turboquant needs rotary position embeddings")
    yield from _fused_mistakes(geometry)


def _fused_mistakes(geometry: Geometry) -> Iterator[Finding]:
    """The library puts Llama's attention in place of the model's own, whatever that was."""
    settings, model_type = geometry.settings, geometry.model_type
    rope = settings.section("rope_parameters")
    declared_share = settings.number("partial_rotary_factor", 0.25 if model_type == "stablelm" else 1)
    if rope.number("partial_rotary_factor", declared_share) != 1:
        yield _raises("fused-turboquant cannot rotate only a part of each head")
    norms = {shapes["k_norm"] for shapes in (geometry.modules or {}).values() if "k_norm" in shapes}
    if model_type in _WHOLE_WIDTH_NORM or (norms - {(geometry.head_dim,)} and not geometry.head_dim_varies):
        yield _raises("fused-turboquant cannot apply a key norm that spans several heads")
    if geometry.has_gated_queries:
        yield _raises("fused-turboquant takes the gate in q_proj for more heads")
    unused = sorted({part for shapes in (geometry.modules or {}).values() for part in shapes} - _USED_PARTS)
    if model_type in _OWN_STEPS:
        yield _miscomputes(_OWN_STEPS[model_type])
    elif unused and not geometry.is_hybrid:
        yield replace(_miscomputes("some weights of its attention"), found=shown(unused))
    if settings.has("clip_qkv"):
        yield _miscomputes("that it clips queries, keys and values")
    if model_type in _INTERLEAVED_ROPE:
        yield _miscomputes("its interleaved rotary embedding")
    usual_scale = geometry.head_dim**-0.5
    scale = settings.number("attention_multiplier", 1 if model_type.startswith("granite") else usual_scale)
    divisor = settings.number("query_pre_attn_scalar", geometry.head_dim)
    if abs(scale / usual_scale - 1) > 1e-3 or divisor != geometry.head_dim:
        yield _miscomputes("its own attention scale")
    uses_rope = settings.values.get("no_rope_layers")
    if not all(uses_rope) if isinstance(uses_rope, list) else model_type == "smollm3":
        yield _miscomputes("that some layers have no rotary embedding")


def _turbokv(geometry: Geometry, bits: int) -> Iterator[Finding]:
    if not geometry.attention_layers:
        yield _rejects("the model has no plain attention layer, whose cache turbokv could pack")
    if geometry.is_latent:
        yield _raises("turbokv assumes that keys and values are one head wide, which latent ones are not")
    elif geometry.head_dim_varies:
        yield _raises("turbokv assumes one head size for all keys and values")
    elif geometry.head_dim * bits % 8:
        yield _rejects("turbokv cannot pack this head size into whole bytes", geometry.head_dim)
    if geometry.head_dim > _LARGEST_SOUND_TURBOKV_HEAD:
        yield Finding(
            "runtime-codebook",
            "warning",
            "at this head size turbokv's codebook has unusable levels, which raises its error",
            expected=f"at most {_LARGEST_SOUND_TURBOKV_HEAD}",
            found=str(geometry.head_dim),
            fix="Prefer the fused-turboquant sidecar.",
        )

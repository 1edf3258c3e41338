"""Which settings of a config can matter, in one spelling."""

import re
from dataclasses import dataclass
from typing import Any

from weighbridge.ir.checkpoint import Json
from weighbridge.ir.findings import Finding, Severity
from weighbridge.storage.inventory import CONFIG

TIE = "tie_word_embeddings"
ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor")

# For training, saving and generating. Releases of transformers add and drop many of these as they save.
_INCIDENTAL = re.compile(
    r"""_name_or_path|_commit_hash|_attn_implementation\w*|(torch_)?dtype|transformers_version|auto_map
    |(bos|eos|pad|sep)_token_id|tokenizer_class|use_cache|cache_implementation|unsloth_\w+
    |transformers_weights
    |\w*(dropout|pdrop|layerdrop|aux_loss|z_loss|jitter|initializer)\w*|init_std|summary_\w+
    |pretraining_tp|gradient_checkpointing|chunk_size_feed_forward|return_dict\w*
    |output_(attentions|hidden_states|router_logits|scores)|id2label|label2id|problem_type
    |torchscript|use_bfloat16|tf_legacy_loss|pruned_heads|finetuning_task|task_specific_params|prefix
    |(min|max)_length|do_sample|temperature|top_[kp]|typical_p|num_(beams|beam_groups|return_sequences)
    |(length|repetition|diversity|exponential_decay_length)_penalty|early_stopping|bad_words_ids
    |\w*no_repeat_ngram_size|forced_(bos|eos)_token_id|remove_invalid_values|\w*suppress_tokens""",
    re.VERBOSE,
)
# The model types in which such a setting does reach the logits. They were found by changing each setting
# in a tiny model of every generating type, and by reading the code of the other types.
_MATTERS_IN = {
    # Positions are counted from the padding token, or the model masks or zeroes it by itself.
    "pad_token_id": """altclip_text_model bridgetower_text_model camembert clap_text_model data2vec-text dpr
        esm flaubert fsmt ibert kosmos_2_5_text_model kosmos_2_text_model layoutlmv3 lilt longformer luke
        m2m_100 markuplm mpnet nllb-moe roberta roberta-prelayernorm seamless_m4t seamless_m4t_v2
        prophetnet speech_to_text speecht5 t5_gemma_module t5gemma trocr xglm xlm xlm-roberta xlm-roberta-xl
        xmod youtu""",
    # The model pools at this token, or starts a new document after it.
    "eos_token_id": """aimv2_text_model clip_text_model clipseg_text_model groupvit_text_model
        metaclip_2_text_model xclip_text_model qwen4_exp_text qwen4_moe_text""",
    "initializer_range": "dory",  # it divides by this as it runs
    "sep_token_id": "longformer",
    # The router masks its scores by this threshold, in inference too.
    "router_jitter_noise": "phimoe",
}
# transformers saves these again under their newer names.
_ROPE_ALIASES = {"mrope": "default", "su": "longrope"}
_ROPE_DEFAULTS = {"rope_theta": 10_000, "partial_rotary_factor": 1}
_SCALED_BY_CONTEXT = ("dynamic", "yarn", "longrope")


class _Absent:
    def __repr__(self) -> str:
        return "no such key"


ABSENT: Any = _Absent()


@dataclass(frozen=True, slots=True)
class Change:
    key: str
    wanted: Any
    found: Any
    # Otherwise the setting differs, and nothing known computes with it.
    moves_logits: bool = True
    # Why transformers cannot load the config.
    rejection: str | None = None

    def finding(self, severity: Severity) -> Finding:
        if self.rejection:
            message = "transformers loads the reference's config, and rejects this one"
            fix = "Restore it from the reference."
            return Finding("config-rejected", "error", message, CONFIG, self.key, None, self.rejection, fix)
        subject = "a setting that the model computes with" if self.moves_logits else "a setting of the model"
        expected, found = (repr(each)[:80] for each in (self.wanted, self.found))
        fix = "Restore it, or compare with a reference that has it too."
        message = f"{subject} differs from the reference's"
        return Finding("config-changed", severity, message, CONFIG, self.key, expected, found, fix)


def is_incidental(key: str, model_type: str | None) -> bool:
    """`model_type` is None for a model's own code, which may well descend from RoBERTa's or PhiMoE's."""
    if key in _MATTERS_IN and model_type is not None:
        return model_type not in _MATTERS_IN[key].split()
    return key not in ("pad_token_id", "router_jitter_noise") and _INCIDENTAL.fullmatch(key) is not None


def rope_changes(found: Json, wanted: Json, prefix: str) -> list[Change]:
    ours, theirs = _rope(found), _rope(wanted)
    # Of two kinds of scaling, only the parameters that both have are worth naming.
    is_same_kind = ours.get("rope_scaling") == theirs.get("rope_scaling")
    return [
        Change(prefix + key, theirs.get(key, ABSENT), ours.get(key, ABSENT))
        for key in theirs | ours
        if ours.get(key) != theirs.get(key)
        and (is_same_kind or "." not in key or key in ours.keys() & theirs)
    ]


def _rope(section: Json) -> Json:
    """In one spelling: transformers 5 moved `rope_theta` and `rope_scaling` into `rope_parameters`."""
    rope = section.get("rope_parameters") or section.get("rope_scaling") or {}
    if not isinstance(rope, dict):
        return {"rope_parameters": rope}
    if layers := {kind: value for kind, value in rope.items() if isinstance(value, dict)}:
        return {
            f"{key}[{kind}]": value
            for kind, parameters in layers.items()
            for key, value in _rope(section | {"rope_parameters": parameters, "rope_scaling": None}).items()
        }
    rope = {key: value for key, value in rope.items() if value is not None}
    names = rope.pop("rope_type", None), rope.pop("type", None)
    kind = str(names[0] or names[1] or "default")
    settings = {key: rope.pop(key, section.get(key) or usual) for key, usual in _ROPE_DEFAULTS.items()}
    settings |= {f"rope_scaling.{key}": value for key, value in rope.items()}
    settings["rope_scaling"] = _ROPE_ALIASES.get(kind, kind)
    if settings["rope_scaling"] in _SCALED_BY_CONTEXT:
        settings["max_position_embeddings"] = section.get("max_position_embeddings")
    return settings

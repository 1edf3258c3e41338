"""Values of a config that our readers forgive, and the loaders that read it through transformers do not."""

import json
from collections.abc import Callable, Iterator

from weighbridge.ir.checkpoint import text_sections
from weighbridge.ir.findings import Finding
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.problems import Effect, Problem, rewrite_as
from weighbridge.runtimes.runtime import Rule
from weighbridge.runtimes.stored import Stored

_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "head_dim"),
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "num_nextn_predict_layers"),
)


def whole_sizes(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    if not stored.family.is_known:  # a model's own code may take anything
        return
    for prefix, section in text_sections(stored.source.config).items():
        for key in _SIZES:
            if isinstance(value := section.get(key), float | str):
                message = "the loader needs this size as an integer, without a point or quotes"
                file, found, fix = stored.source.config_file, json.dumps(value), "Correct it in the config."
                finding = Finding("config-invalid", "error", message, file, prefix + key, None, found, fix)
                yield Problem(Effect.REJECTED, finding)


def method_name(as_read: Callable[[str], str], effect: Effect) -> Rule:
    """`as_read` is what the loader does to `quant_method` before it looks the name up."""

    def rule(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
        method = stored.settings.values.get("quant_method") if stored.settings else None
        if isinstance(method, str) and as_read(method) != (plain := method.strip().lower()):
            message, fix = "the loader does not know quant_method in this spelling", rewrite_as(stored.format)
            file, shown = stored.source.config_file, (json.dumps(plain), json.dumps(method))
            yield Problem(
                effect, Finding("config-misread-by-loader", "warning", message, file, None, *shown, fix)
            )

    return rule

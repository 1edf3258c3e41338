"""Whether a sidecar, whose fields all have the right types, agrees with itself and with its neighbours."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

from weighbridge.formats.turboquant.fields import MEND, shown
from weighbridge.formats.turboquant.json_schemas import FUSED, POLARQUANT, QJL, TURBOKV
from weighbridge.formats.turboquant.sidecar import Sidecar
from weighbridge.formats.turboquant.writing import TRELLIS_FIELDS, key_cache_type, needs_trellis
from weighbridge.ir.checkpoint import Json
from weighbridge.ir.findings import Finding

_LOCAL_PATH = re.compile(r"[/\\~]|[A-Za-z]:[/\\]")


def consistency_findings(sidecar: Sidecar) -> Iterator[Finding]:
    rules = {FUSED: _fused, TURBOKV: _turbokv, QJL: _qjl, POLARQUANT: _polarquant}[sidecar.kind]
    for finding in (*_shared(sidecar), *rules(sidecar.document)):
        yield replace(finding, file=sidecar.file, fix=finding.fix or MEND)


def disagreements(sidecars: list[Sidecar]) -> Iterator[Finding]:
    for first, second in combinations(sidecars, 2):
        if first.path.parent != second.path.parent or POLARQUANT in (first.kind, second.kind):
            continue
        for key in ("head_dim", "num_hidden_layers"):
            if first.document[key] != second.document[key]:
                message = "two sidecars of one folder describe different models"
                expected, found = f"{first.document[key]} as in {first.path.name}", str(second.document[key])
                fix = "Delete the stale one."
                yield Finding("sidecars-disagree", "error", message, second.file, key, expected, found, fix)


def _shared(sidecar: Sidecar) -> Iterator[Finding]:
    document, kind = sidecar.document, sidecar.kind
    for key in ("source_model", "calibration_file"):
        if isinstance(path := document.get(key), str) and _LOCAL_PATH.match(path):
            message, fix = "this path means nothing on another machine", "Give a Hub id or a relative path."
            yield Finding("sidecar-local-path", "warning", message, tensor=key, found=shown(path), fix=fix)
    if kind.library is None:
        return
    library = (document["recipe"] if kind is FUSED else document)["library"]
    if library != kind.library:
        message = "the sidecar names a library version whose behaviour was not examined"
        fix = "Check that its rotation, tables and packing are unchanged."
        yield Finding(
            "sidecar-library", "warning", message, None, "library", kind.library, shown(library), fix
        )
    if document["calibration_samples"] and not document["calibration_file"]:
        message = "samples are counted, but there is no calibration file"
        found = str(document["calibration_samples"])
        yield Finding("sidecar-calibration", "error", message, None, "calibration_samples", "0", found)


def _layer_count(document: Json, key: str) -> Iterator[Finding]:
    if not 1 <= document[key] <= document["num_hidden_layers"]:
        message = "the count of attention layers is impossible"
        expected = f"1 to {document['num_hidden_layers']}"
        yield Finding("sidecar-layer-count", "error", message, None, key, expected, str(document[key]))


def _fused(document: Json) -> Iterator[Finding]:
    recipe = document["recipe"]
    yield from _layer_count(document, "eligible_layers")
    if recipe["head_dim"] not in (None, document["head_dim"]):
        message = "the override of the head size differs from head_dim"
        expected, found = str(document["head_dim"]), str(recipe["head_dim"])
        yield Finding("sidecar-head-dim", "error", message, None, "recipe.head_dim", expected, found)
    if recipe["bits"] == 2:
        message = "the runtime takes 2 bits, but its writer never emits them, and no kernel target has them"
        yield Finding("sidecar-two-bits", "warning", message, tensor="recipe.bits", fix="Use 3 or 4 bits.")
    if not recipe["verify"]:
        message, fix = "the library's smoke test is off", "Run `weighbridge verify PATH --checks kv`."
        yield Finding("sidecar-unverified", "warning", message, tensor="recipe.verify", fix=fix)


def _turbokv(document: Json) -> Iterator[Finding]:
    skipped, layers = document["skip_layers"], document["num_hidden_layers"]
    valid = {layer for layer in skipped if 0 <= layer < layers}
    for is_broken, message in (
        (len(valid) < len(set(skipped)), "a skipped layer is not one of the model's"),
        (len(set(skipped)) < len(skipped), "a skipped layer is listed twice"),
        (len(valid) == layers, "every layer is skipped, so nothing is compressed"),
    ):
        if is_broken:
            yield Finding("sidecar-skip-layers", "error", message, tensor="skip_layers", found=shown(skipped))
    missing = [key for key in TRELLIS_FIELDS if key not in document]
    if len(missing) == len(TRELLIS_FIELDS):
        return
    if missing:
        message = "trellis, context_length and cache_type_k come together or not at all"
        yield Finding("sidecar-trellis", "error", message, tensor=missing[0])
        return
    if needs_trellis(document["context_length"]) and not document["trellis"]:
        message = "a context of 65,536 tokens or more needs the trellis"
        yield Finding("sidecar-trellis", "error", message, None, "trellis", "true", "false")
    expected, found = key_cache_type(document["nbits"], document["trellis"]), document["cache_type_k"]
    if found != expected:
        message = "the cache type does not follow from nbits and trellis"
        yield Finding("sidecar-trellis", "error", message, None, "cache_type_k", expected, shown(found))
    elif found == "turbo2_0":
        message = "no kernel target covers a 2-bit cache, so only the Python library can run it"
        yield Finding("sidecar-two-bits", "warning", message, tensor="cache_type_k", fix="Use 4 bits.")


def _qjl(document: Json) -> Iterator[Finding]:
    yield from _layer_count(document, "n_full_attention_layers")
    key = "kv_reduction_factor_estimated"
    ratio = document["kv_bytes_per_token_baseline"] / document["kv_bytes_per_token_qjl_plus_value"]
    if not math.isclose(document[key], ratio, rel_tol=5e-3):
        message = "the reduction is not the ratio of the two byte counts"
        yield Finding("sidecar-figures", "error", message, None, key, f"{ratio:.4g}", str(document[key]))
    for key in ("outlier_count_general", "outlier_count_initial_layers"):
        if document[key] > document["head_dim"]:
            message, expected = "there are more outliers than channels", f"at most {document['head_dim']}"
            yield Finding("sidecar-field-value", "error", message, None, key, expected, str(document[key]))
    for key in ("projection_dim_per_head", "projection_dim_per_head_initial"):
        if document[key] % 8:
            message, expected = "the signs do not fill whole bytes", "a multiple of 8"
            yield Finding("sidecar-field-value", "error", message, None, key, expected, str(document[key]))


def _polarquant(document: Json) -> Iterator[Finding]:
    if document["average_block_mse"] > document["max_block_mse"]:
        message = "the average error exceeds the largest"
        expected, found = f"at most {document['max_block_mse']}", str(document["average_block_mse"])
        yield Finding("sidecar-figures", "error", message, None, "average_block_mse", expected, found)
    if (size := document["recipe"]["block_size"]) & (size - 1):
        message, expected = "a Hadamard block cannot have this size", "a power of two"
        yield Finding("sidecar-field-value", "error", message, None, "recipe.block_size", expected, str(size))
    if "method" not in document:
        message = "the writer omits this field, but the publishing gate demands it"
        yield Finding(
            "sidecar-method", "warning", message, tensor="method", fix='Add "method": "polarquant".'
        )

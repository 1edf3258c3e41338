"""The settings in which a config differs from its reference's."""

import json
from collections.abc import Iterator

from weighbridge.ir.checkpoint import Checkpoint, Json, text_config
from weighbridge.ir.dtypes import CONFIG_NAMES
from weighbridge.storage.inventory import WEIGHTS_KEY
from weighbridge.verifiers.configs.custom_code import stated_changes
from weighbridge.verifiers.configs.settings import ABSENT, TIE, Change

# transformers takes any other name for a kernel that must be installed or downloaded.
_BUILT_IN_KERNELS = (None, "eager", "sdpa", "grouped_mm", "batched_mm")


def config_changes(checkpoint: Checkpoint, reference: Checkpoint) -> list[Change]:
    """A change of `TIE` is listed whether or not the tensors make it matter."""
    found, wanted = checkpoint.config, reference.config
    if not (found and wanted):
        return []
    texts = [json.dumps(_essence(config), sort_keys=True) for config in (found, wanted)]
    # Importing transformers takes seconds, so only configs that differ pay for it.
    if texts[0] == texts[1]:
        return list(_tie_changes(found, wanted))
    from weighbridge.verifiers.configs.loaded import compare_as_loaded

    loaded = compare_as_loaded(json.dumps(found), json.dumps(wanted))
    changes = list(_class_changes(found, wanted))
    if loaded is None or loaded.rejection:
        changes += [*stated_changes(found, wanted, reference.side_files), *_tie_changes(found, wanted)]
        if loaded is not None:
            keys = [change.key for change in changes if change.moves_logits]
            keys += [key for key in wanted | found if repr(found.get(key)) != repr(wanted.get(key))]
            changes.append(Change(next(iter(keys), "model_type"), None, None, rejection=loaded.rejection))
        return changes
    changes += [*loaded.changes, *_tie_changes(loaded.found, loaded.wanted)]
    if found.get("auto_map") and wanted.get("auto_map"):  # whoever trusts the checkpoint's code runs that
        completed = (
            loaded.found | {"auto_map": found["auto_map"]},
            loaded.wanted | {"auto_map": wanted["auto_map"]},
        )
        changes += [each for each in stated_changes(*completed, reference.side_files) if each.moves_logits]
    gravest = {change.key: change for change in sorted(changes, key=lambda change: change.moves_logits)}
    return list(gravest.values())


def _essence(config: Json) -> Json:
    """Without what a conversion or a second save changes. Of the tie, only whether it is stated."""
    return {
        key: _essence(value) if isinstance(value, dict) else (key == TIE and type(value) is bool) or value
        for key, value in config.items()
        if key not in ("transformers_version", "_name_or_path", WEIGHTS_KEY)
        and not (key in ("dtype", "torch_dtype") and value in CONFIG_NAMES.values())
    }


def _tie_changes(found: Json, wanted: Json) -> Iterator[Change]:
    is_tied, was_tied = (config.get(TIE, text_config(config).get(TIE)) for config in (found, wanted))
    if None not in (is_tied, was_tied) and is_tied != was_tied:
        yield Change(TIE, was_tied, is_tied)


def _class_changes(found: Json, wanted: Json) -> Iterator[Change]:
    if "model_type" in wanted and found.get("model_type") != wanted["model_type"]:
        yield Change("model_type", wanted["model_type"], found.get("model_type", ABSENT))
    ours, theirs = found.get("architectures"), wanted.get("architectures")
    if theirs and str(ours).lower() != str(theirs).lower():
        yield Change("architectures", theirs, ours or ABSENT, moves_logits=bool(ours))
    if found.get("auto_map") and not wanted.get("auto_map"):
        yield Change("auto_map", ABSENT, found["auto_map"], moves_logits=False)
    for key in ("attn_implementation", "experts_implementation"):
        if found.get(key) not in (wanted.get(key), *_BUILT_IN_KERNELS):
            yield Change(key, wanted.get(key, ABSENT), found[key])

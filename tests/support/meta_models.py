"""Checkpoints that have the names and shapes of a real model class, and no values."""

import dataclasses
import json
import random
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from scripts.family_facts.writing import VERSION_FILE
from scripts.tiny_models import auto_class, tiny_config
from weighbridge.ir.checkpoint import Checkpoint, Origin
from weighbridge.ir.tensor import Computed
from weighbridge.verifiers.audit.biases import check_biases
from weighbridge.verifiers.audit.structure import check_structure

needs_the_recorded_release = pytest.mark.skipif(
    transformers.__version__ != VERSION_FILE.read_text().strip(),
    reason="the entries describe another release of transformers: run `python -m scripts.family_facts`",
)


def meta_model(model_type, **settings):
    with torch.device("meta"):
        return auto_class(model_type).from_config(tiny_config(model_type, **settings))


def as_saved(model, in_memory_names=False):
    state = {k: v for k, v in model.state_dict().items() if k not in model.all_tied_weights_keys}
    state = state if in_memory_names else revert_weight_conversion(model, state)
    config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
    tensors = {name: Computed("BF16", tuple(value.shape), None) for name, value in state.items()}
    return Checkpoint("dense", Origin("meta", Path("meta")), config, {}, tensors)


def variants(model_type, count):
    """Models with several switches flipped at once, as no build behind an entry had them."""
    rng, fields = random.Random(model_type), dataclasses.fields(transformers.CONFIG_MAPPING[model_type])
    general = transformers.PreTrainedConfig().to_dict().keys() - {"tie_word_embeddings"}
    switches = [each for each in fields if type(each.default) is bool and each.name not in general]
    models = []
    for _ in range(count):
        settings = {each.name: not each.default for each in switches if rng.random() < 0.5}
        with suppress(Exception):  # not every mixture makes a model
            models.append(meta_model(model_type, **settings))
    return models


def structure_faults(checkpoint, severities=("error", "warning")):
    """Tiny configs promise draft layers, which no class of transformers builds."""
    findings = [*check_structure(checkpoint, (), True), *check_biases(checkpoint, True, None)]
    return {
        (finding.code, finding.tensor)
        for finding in findings
        if finding.severity in severities and (finding.code, finding.severity) != ("layer-missing", "warning")
    }

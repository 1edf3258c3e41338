"""Records what real vLLM builds for each architecture, as `weighbridge/runtimes/vllm/architectures.json`.

python -m tests.conformance.record_vllm
"""

import json
import re
import tempfile
from pathlib import Path

from scripts.tiny_models import LAYERS, model_types
from tests.conformance import corpus, loaders
from weighbridge.families import family_of
from weighbridge.ir.name_order import indices_of
from weighbridge.runtimes.common.layers import EXPERT_PARTS
from weighbridge.runtimes.vllm import architectures
from weighbridge.runtimes.vllm.architectures import SKIPPED, Architecture

FILE = Path(architectures.__file__).with_suffix(".json")


def row_of(trace):
    """The facts of one architecture, from `vllm_load --trace`. None if its tiny model shows none."""
    config = json.loads(Path(trace["folder"], "config.json").read_text())
    if "matrices" not in trace:
        return {"is_refused": True} if config["model_type"] in corpus.REFUSED_BY_VLLM else None
    mappers = [[step for step in mapper if step[2] is not None] for mapper in trace["renames"]]
    row = {"mappers": mappers if any(mappers) else [], "fused": trace["fused"]}
    key_of, family = Architecture(**row).key, family_of(config)
    layers, banks, whole = {}, {}, set()
    # Where matrices of one kind differ, the one that is asked about counts, so it comes last.
    for name, holders in sorted(trace["matrices"].items(), key=lambda entry: (bool(entry[1]), any(entry[1]))):
        module = name.removesuffix(".weight")
        if len(holders) > 1 and family.is_embedding(module):  # tied, so the head has no matrix of its own
            heads = [layer for layer in holders if layer and layer["kind"] == "head"]
            holders = [layer for layer in holders if layer not in heads]
            layers |= {key_of(family.head): _entry(key_of(family.head), head, module) for head in heads}
        layer = next(filter(None, holders), None)
        if layer and layer["kind"] == "experts":
            banks[_template(layer["name"], module)] = tuple(layer["parts"])
        elif name.endswith(".weight"):
            layers[key_of(module)] = _entry(key_of(module), layer, module) if holders else SKIPPED
            if layer and not layer["parts"] and layer["name"].rpartition(".")[2] in trace["fused"]:
                whole.add(key_of(module))
    parts = next(iter(banks.values()), EXPERT_PARTS)
    row |= {"layers": dict(sorted(layers.items())), "asked_whole": sorted(whole), "banks": sorted(banks)}
    row |= {} if parts == EXPERT_PARTS else {"expert_parts": list(parts)}
    row |= trace["activations"]
    return {key: value for key, value in row.items() if value != []}


def _entry(key, layer, module):
    if layer is None:
        return "plain"
    template = _template(layer["name"], module)
    return layer["kind"] if template.replace("#", "0") == key else f"{layer['kind']} {template}"


def _template(name, module):
    own, stored = indices_of(name), indices_of(module)
    is_shifted = own[:1] == [str(int(index) + LAYERS) for index in stored[:1]] != []
    assert is_shifted or own == stored[: len(own)], f"{module} goes to {name}, under other indices"
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "+" if is_shifted else "#", name)


def table(traces):
    """Architectures with the same facts share a row."""
    rows = {}
    for trace in sorted(traces, key=lambda trace: Path(trace["folder"]).name):
        if facts := row_of(trace):
            row = rows.setdefault(json.dumps(facts), {"classes": [], "model_types": []} | facts)
            row["classes"] = sorted({*row["classes"], trace["architecture"]})
            row["model_types"].append(Path(trace["folder"]).name)
    return "[\n" + ",\n".join(map(json.dumps, rows.values())) + "\n]\n"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        FILE.write_text(table(loaders.ask("vllm", corpus.dense_models(scratch, model_types()), "--trace")))

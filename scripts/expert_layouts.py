"""Write `families/experts.json`: how each model type's class in transformers stores its experts.

Run `python -m scripts.expert_layouts` after a release of transformers.
"""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Interleave, Transpose, revert_weight_conversion

from scripts.tiny_models import auto_class, model_types, tiny_config

TABLE = Path(__file__).parents[1] / "weighbridge" / "families" / "experts.json"
_MEMBERS = {"gate_up_proj": ["gate_proj", "up_proj"], "up_proj": ["up_proj"], "down_proj": ["down_proj"]}


def layout_of(model: Any) -> dict[str, Any] | None:
    """None for a model without a bank of experts."""
    modules = model.named_modules()
    name, bank = next(((name, module) for name, module in modules if _is_bank(name, module)), ("", None))
    if bank is None:
        return None
    converters = [entry for entry in get_model_conversion_mapping(model) if hasattr(entry, "operations")]
    # Llama 4's bank predates the common interface, and says nothing of itself.
    is_transposed = getattr(bank, "is_transposed", type(bank).__name__ == "Llama4TextExperts")
    layer = re.match(r".*?\.\d+\.", name)[0]
    parameters = {
        key: value for key, value in model.named_parameters() if key.startswith(layer) and "shared" not in key
    }
    layout: dict[str, Any] = {"members": [], "saved": [], "loaded": []}
    for leaf in filter(lambda leaf: hasattr(bank, leaf), _MEMBERS):
        full = f"{name}.{leaf}"
        steps = [
            step
            for entry in converters
            if any(re.search(pattern, full) for pattern in entry.target_patterns)
            for step in entry.operations
        ]
        # ERNIE stores the banks of a layer's text and vision experts as one.
        alike = {key: value for key, value in parameters.items() if key.endswith(leaf) and value.ndim == 3}
        stored = revert_weight_conversion(model, alike)
        stacks = [key for key, tensor in stored.items() if tensor.ndim == 3]
        members = _MEMBERS[leaf] if stacks else list(dict.fromkeys(key.split(".")[-2] for key in stored))
        loaded = {
            "name": _in_block(full),
            "members": members,
            "transposed": is_transposed,
            "interleaved": len(members) > 1 and not getattr(bank, "is_concatenated", True),
            "bias": hasattr(bank, f"{leaf}_bias") and f"{_in_block(full)}_bias",
        }
        layout["members"] += members
        layout["loaded"].append(_stated(loaded))
        for index, key in enumerate(stacks):
            own = {"name": _in_block(key), "members": members if len(stacks) == 1 else [members[index]]}
            alternates = loaded["interleaved"] or any(isinstance(step, Interleave) for step in steps)
            layout["saved"].append(_stated(loaded | own | {"interleaved": alternates}))
        if any(isinstance(step, Transpose) and step.check_dims for step in steps):
            layout["either_way"] = True
    return layout


def on_meta(model_type: str) -> Any:
    """None if the class cannot be built."""
    for make_config in (tiny_config, transformers.AutoConfig.for_model):
        try:
            with torch.device("meta"):
                return auto_class(model_type).from_config(
                    make_config(model_type), attn_implementation="eager"
                )
        except Exception:  # each class fails in its own way
            continue
    return None


def _is_bank(name: str, module: torch.nn.Module) -> bool:
    return getattr(getattr(module, "down_proj", None), "ndim", 0) == 3 and "shared" not in name


def _in_block(name: str) -> str:
    return re.search(r"(?<=\.)(experts\.)?\w+?(\.weight)?$", name)[0]


def _stated(record: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if value}


def main() -> None:
    transformers.logging.set_verbosity_error()
    layouts, of_decoders = {}, {}
    for model_type in model_types():
        if (model := on_meta(model_type)) is not None and (layout := layout_of(model)):
            layouts[model_type] = of_decoders[model.config.get_text_config().model_type] = layout
    users = defaultdict(list)
    for model_type, layout in sorted((of_decoders | layouts).items()):
        users[json.dumps(layout)].append(model_type)
    rows = [json.dumps({"model_types": types, **json.loads(layout)}) for layout, types in users.items()]
    TABLE.write_text("[\n" + ",\n".join(rows) + "\n]\n", encoding="utf-8")


if __name__ == "__main__":
    main()

"""How a family stores its experts. Shapes cannot tell: gpt-oss's matrices are square, and interleaved."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files

from weighbridge.families.entries import lineage
from weighbridge.ir.checkpoint import Json, text_config
from weighbridge.ir.stack import Stack

Shape = tuple[int, ...]


@dataclass(frozen=True)
class ExpertLayout:
    """In each tuple, what projects back to the hidden size comes last."""

    # The matrices of one expert.
    members: tuple[str, ...]
    # The stacks of a dense checkpoint. Empty if it has a module for each expert and member.
    saved: tuple[Stack, ...]
    # The stacks that transformers holds in memory, and also reads from a file.
    loaded: tuple[Stack, ...]
    # Whether the stacks may also be transposed, as published Qwen3-VL checkpoints have them.
    either_way: bool = False
    is_known: bool = True

    def locate(self, name: str, by_module: bool = False) -> tuple[str, Stack] | None:
        """The block and the stack of a tensor that has an axis of experts, or of its module."""
        for stack in sorted((*self.saved, *self.loaded), key=lambda stack: -len(stack.name)):
            endings = (stack.module,) if by_module else (stack.name, f"{stack.module}.weight")
            for ending in endings:
                if name.endswith(f".{ending}") and not name.endswith(f"experts.{ending}"):
                    return name.removesuffix(f".{ending}"), stack
        return None

    def oriented(self, stack: Stack, shape_of: Callable[[Stack], Shape | None]) -> Stack:
        """The stack as this block has it. The two stacks of a block are never both square."""
        if not self.either_way:
            return stack
        inward, outward = map(shape_of, self.loaded)
        is_transposed = bool(inward and outward and inward[1:] == (outward[-1], 2 * outward[1]))
        return replace(stack, transposed=is_transposed)


# transformers' usual stacks, which is all that can be assumed of an unknown model type.
_ASSUMED = ExpertLayout(
    ("gate_proj", "up_proj", "down_proj"),
    (),
    (Stack("experts.gate_up_proj", ("gate_proj", "up_proj")), Stack("experts.down_proj", ("down_proj",))),
    either_way=True,
    is_known=False,
)


def expert_layout(config: Json) -> ExpertLayout:
    """That of the model's own type, or else that of the decoder which it wraps."""
    types = (str(section.get("model_type")) for section in (config, text_config(config)))
    alike = (other for model_type in types for other in lineage(model_type))
    return next(filter(None, map(_layouts().get, alike)), _ASSUMED)


def is_built_split(config: Json, format_name: str) -> bool:
    """Whether transformers builds a module for each expert, dense ones too, in a model of this format."""
    return format_name == "compressed-tensors" and text_config(config).get("model_type") == "llama4_text"


@cache
def _layouts() -> dict[str, ExpertLayout]:
    layouts: dict[str, ExpertLayout] = {}
    for row in json.loads((files(__package__) / "experts.json").read_bytes()):
        saved, loaded = (
            tuple(Stack(**stack | {"members": tuple(stack["members"])}) for stack in row[form])
            for form in ("saved", "loaded")
        )
        layout = ExpertLayout(tuple(row["members"]), saved, loaded, row.get("either_way", False))
        layouts |= dict.fromkeys(row["model_types"], layout)
    return layouts

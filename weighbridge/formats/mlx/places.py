"""The tensors for which mlx-lm's model has no place."""

from weighbridge.families import Role, family_of
from weighbridge.families.mlx import MlxEntry
from weighbridge.ir.checkpoint import Checkpoint

# Old checkpoints store this, and every loader computes it from the config.
COMPUTED = ".rotary_emb.inv_freq"
_DRAFT = "mtp."


def homeless(model: Checkpoint, entry: MlxEntry, is_converted: bool = True) -> list[str]:
    """Tensors and quantized modules. The loader drops draft layers from a folder that it must convert."""
    family = family_of(model.config)

    def has_place(name: str) -> bool:
        if entry.is_skipped(name) or name.endswith(COMPUTED):
            return True
        if name.startswith(_DRAFT):
            return bool(entry.shifted_when) and not is_converted
        module = name.removesuffix(".weight").removesuffix(".bias")
        return bool(family.part(module) or family.role(module) is Role.HEAD or entry.stack_of(module))

    return [name for name in (*model.weights, *model.tensors) if not has_place(name)]

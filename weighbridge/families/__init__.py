"""What a model type's tensors are: their roles, and what is fused, tied, transposed or renamed."""

from weighbridge.families.entries import Role
from weighbridge.families.family import Family, family_of, is_text_generator

__all__ = ["Family", "Role", "family_of", "is_text_generator"]

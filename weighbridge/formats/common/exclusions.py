"""Lists of dense layers for loaders that match each entry as a substring of a module's name."""

from weighbridge.families import family_of
from weighbridge.formats.common.naming import unquantized_linears
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.modules import natural_key


def dense_names(checkpoint: Checkpoint) -> dict[str, bool]:
    """Each name under which a loader must skip a layer, and whether it is also part of a quantized one's."""
    family = family_of(checkpoint.config)
    quantized = family.served_names(checkpoint.weights)
    all_quantized = "\n".join(quantized)
    names = family.served_names(unquantized_linears(checkpoint)) - quantized
    return {name: name in all_quantized for name in sorted(names, key=natural_key)}

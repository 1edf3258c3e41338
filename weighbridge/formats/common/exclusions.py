"""Lists of dense layers for loaders that match each entry as a substring of a module's name."""

from weighbridge.formats.common.naming import served_names, unquantized_linears
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.name_order import natural_key


def dense_names(checkpoint: Checkpoint) -> dict[str, bool]:
    """Each name under which a loader must skip a layer, and whether it is also part of a quantized one's."""
    quantized = served_names(checkpoint, checkpoint.weights)
    all_quantized = "\n".join(quantized)
    names = served_names(checkpoint, unquantized_linears(checkpoint)) - quantized
    return {name: name in all_quantized for name in sorted(names, key=natural_key)}

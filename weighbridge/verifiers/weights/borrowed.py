"""Tensors that a state dict or a package took from the very model that it is compared with."""

from weighbridge.families import family_of
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import Finding
from weighbridge.reports.model import Layer


def judge_borrowed(
    checkpoint: Checkpoint, reference: Checkpoint, names: list[str]
) -> tuple[list[Layer], list[Finding]]:
    """Those of `names` that the file should hold become skipped layers, so that the gate misses them."""
    if checkpoint.base is None or checkpoint.base.root != reference.origin.root:
        return [], []
    family, files = family_of(checkpoint.config), set(map(str, checkpoint.base.weight_files))
    # A state dict holds only Linears. The reader of a package notes whatever that lacks.
    lacking = {note.tensor for note in checkpoint.notes if note.code == "tensor-from-base"}
    message = "the file lacks this tensor and took it from the reference, so it was compared with itself"
    fix = "If it was left unquantized on purpose, lower min_coverage in the gate's policy."
    layers, findings = [], []
    for name in names:
        tensor = checkpoint.tensors.get(name) or checkpoint.tensors.get(f"{name}.weight")
        if tensor is None or tensor.file not in files:
            continue
        is_linear = len(tensor.shape) == 2 and family.is_block_linear(name.removesuffix(".weight"))
        if is_linear or not lacking.isdisjoint((name, f"{name}.weight")):
            note = "taken from the reference"
            layers.append(Layer(module=name, scheme=tensor.dtype.lower(), status="skipped", note=note))
            findings.append(Finding("tensor-from-reference", "warning", message, tensor=name, fix=fix))
        else:
            findings.append(Finding("tensor-from-reference", "info", message, tensor=name))
    return layers, findings

"""Finds, by dry loads, the layers of each architecture that transformers cannot load quantized.

`python -m scripts.transformers_limits FOLDER [MODEL_TYPE...]` updates the table in runtimes/transformers.
FOLDER holds the models that `scripts.tiny_models` saved. GPTQ and AWQ take real loads: with `--kernels`
first, in an environment that has gptqmodel and optimum, it updates their entries in place of the others.
"""

import json
import re
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import weighbridge
from tests.support.transformers_trials import KERNEL_SCHEMES, convert, real_fault
from weighbridge.converters.options import ConvertOptions
from weighbridge.converters.target_choice import plan_conversion
from weighbridge.formats.registry import ADAPTERS
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.patterns import Patterns
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.stored import Stored
from weighbridge.runtimes.transformers import RUNTIME, architectures
from weighbridge.runtimes.transformers.architectures import DENSE, EVERY_MODULE, module_kind

TABLE = Path(architectures.__file__).with_name(architectures.TABLE)
# For each way of storing codes, a scheme that has it.
STORAGES = {"packed": "w8a16-channel", "int8": "w8a8", "fp8": "fp8a16"}


def planned(
    model: Checkpoint, to: str, scheme: str | None = None, left_dense: set[str] | None = None
) -> Stored:
    exclude = Patterns.parse([f"^{re.escape(name)}$" for name in left_dense or ()], "--exclude")
    options = ConvertOptions(scheme=scheme, exclude=exclude)
    return plan_conversion(model, [ADAPTERS[to]], options, single_file=False).files.stored


def fails_unexplained(stored: Stored) -> bool:
    """Whether the load fails, though no other written rule says that it would."""
    return not is_explained(stored) and any(
        each.severity == "error" for each in RUNTIME.dry_load(stored).findings
    )


def is_explained(stored: Stored) -> bool:
    problems = RUNTIME.problems(stored, Deployment())
    return any(problem.is_fatal and problem.finding.code != architectures.CODE for problem in problems)


def culprits(model: Checkpoint, scheme: str) -> list[str]:
    """The kinds of module that stop the load, each tried alone. Experts cannot be left dense beside them."""
    whole = planned(model, "compressed-tensors", scheme)
    if not fails_unexplained(whole):
        return []
    others = {module for module in whole.checkpoint.weights if not whole.family.expert_bank(module)}
    kinds, found = sorted(set(map(module_kind, others))), []
    for kind in kinds:
        left_dense = {module for module in others if module_kind(module) != kind}
        if fails_unexplained(planned(model, "compressed-tensors", scheme, left_dense)):
            found.append(kind)
    return found if 0 < len(found) < len(kinds) else [EVERY_MODULE]


def entry(folder: Path) -> dict[str, list[str]]:
    model, found = weighbridge.open(folder), {}
    for storage, scheme in STORAGES.items():
        try:
            found[storage] = culprits(model, scheme)
        except weighbridge.RefusedError:
            continue
    if found.get("fp8", True) and fails_unexplained(planned(model, "dense")):
        wide = plan_conversion(model, [ADAPTERS["dense"]], ConvertOptions(dtype="F32"), single_file=False)
        return {} if fails_unexplained(wide.files.stored) else {DENSE: [EVERY_MODULE]}
    return {storage: kinds for storage, kinds in found.items() if kinds}


def kernel_entry(folder: Path) -> dict[str, list[str]]:
    model, found = weighbridge.open(folder), {}
    for to, scheme in KERNEL_SCHEMES.items():
        with tempfile.TemporaryDirectory() as scratch, suppress(weighbridge.RefusedError):
            path = Path(scratch) / to
            stored = planned(model, to, scheme)
            # The kernel for CPUs needs this of a layer's size, which says nothing of the architecture.
            fits_kernel = all(use.rows % 16 == 0 for use in stored.uses)
            if fits_kernel and not is_explained(stored) and convert(folder, path, to, scheme):
                fault = real_fault(path)
                found[to] = [EVERY_MODULE] if fault else []
                print(f"{folder.name} {to}: {fault or 'runs'}")
    return {to: kinds for to, kinds in found.items() if kinds}


def main(*arguments: str) -> None:
    with_kernels = arguments[0] == "--kernels"
    folder, *chosen = arguments[with_kernels:]
    table = json.loads(TABLE.read_bytes())
    for model_type in chosen or sorted(path.name for path in Path(folder).iterdir()):
        old = table.get(model_type, {})
        kept = {key: kinds for key, kinds in old.items() if (key in KERNEL_SCHEMES) != with_kernels}
        table[model_type] = kept | (kernel_entry if with_kernels else entry)(Path(folder) / model_type)
        print(model_type, table[model_type], flush=True)
    rows = (
        f"{json.dumps(name)}: {json.dumps(own, sort_keys=True)}" for name, own in sorted(table.items()) if own
    )
    TABLE.write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""From a planned model to the bytes of each output file."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from weighbridge.converters.planning.plan import Plan
from weighbridge.converters.writing.lineage import provenance_of
from weighbridge.converters.writing.readme import mended_readme
from weighbridge.formats.common.experts import restacked
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import Finding
from weighbridge.ir.name_order import natural_key
from weighbridge.ir.tensor import Tensor
from weighbridge.ir.weight import Weight
from weighbridge.runtimes.stored import Stored
from weighbridge.runtimes.verdicts import looked_up_names
from weighbridge.storage import inventory
from weighbridge.storage.containers import gguf
from weighbridge.storage.containers.kinds import GGUF_FILE, TORCH_FILE
from weighbridge.storage.output.provenance import GGUF_KEY
from weighbridge.storage.output.writer import FilePlan
from weighbridge.storage.text import json_bytes, unreadable

# Keeps a header well under the safetensors library's limit, however small the tensors are.
_MOST_TENSORS_A_SHARD = 100_000


@dataclass(frozen=True)
class Files:
    """All that will be written, by relative path."""

    model: Checkpoint
    shards: dict[str, FilePlan]
    documents: dict[str, bytes]
    copies: dict[str, Path]
    findings: list[Finding]
    # As the rules of the runtimes are asked about it.
    stored: Stored
    # For a model in one file: how much is written between two points that a later run can go on from.
    section_bytes: int | None = None

    @property
    def size(self) -> int:
        copied = sum(map(_file_size, self.copies.values()))
        return (
            sum(shard.size for shard in self.shards.values())
            + sum(map(len, self.documents.values()))
            + copied
        )

    def release(self) -> None:
        """Drop the layout, once the writer has taken its part. Its names and offsets can take 50 MB."""
        self.shards.clear()
        self.documents.clear()
        self.stored.source.tensors = {}
        self.stored.answers.clear()


def lay_out_files(plan: Plan, new_weights: dict[str, Weight]) -> Files:
    """`new_weights` are those of the plan's recipes, or placeholders for them."""
    weights = dict(plan.result.weights)
    for module, weight in new_weights.items():
        weights[module], lost = plan.adapter.settle(weight, plan.target)
        if lost:
            plan.lose(module, lost)
    plan.demand_consent()
    model = replace(
        plan.result, weights={module: weights[module] for module in sorted(weights, key=natural_key)}
    )
    as_stored = restacked(replace(model, format=plan.adapter.name))
    as_stored.aliases = looked_up_names(as_stored)
    output = plan.adapter.write(as_stored, plan.target)
    stored = Stored.planned(as_stored, output)
    left_out = model.left_out | output.left_out
    if output.gguf is not None:
        record = {GGUF_KEY: json_bytes(provenance_of(plan, model, left_out)).decode()}
        header, placed = gguf.lay_out(replace(output.gguf, metadata=output.gguf.metadata | record))
        whole = {str(GGUF_FILE.staged_file): FilePlan(header, tuple(placed))}
        return Files(
            model, whole, {}, {}, [*output.notes, *_named(left_out)], stored, plan.options.shard_bytes
        )
    if output.package is not None:
        from weighbridge.storage.containers.torch_writer import plan_torch_file

        left_out |= dict.fromkeys(
            model.side_files, "a single file holds no side files; the base model supplies them"
        )
        inside = {inventory.PROVENANCE: json_bytes(provenance_of(plan, model, left_out))}
        return Files(
            model,
            {str(TORCH_FILE.staged_file): plan_torch_file(output.package, inside)},
            {},
            {},
            [*output.notes, *_named(left_out)],
            stored,
        )
    shards = _split(output.tensors, plan.options.shard_bytes)
    documents = {inventory.CONFIG: json_bytes(output.config)} if output.config else {}
    if len(shards) > 1:
        documents[inventory.INDEX] = _index(shards)
    documents |= output.files
    provenance = provenance_of(plan, model, left_out)
    readme, notes = mended_readme(plan, model, provenance)
    documents |= {inventory.PROVENANCE: json_bytes(provenance), **readme}
    taken = {name.lower() for name in (*shards, *documents, inventory.INDEX)}
    copies = {
        name: path
        for name, path in model.side_files.items()
        if name.lower() not in taken and name not in left_out
    }
    # Rounding gives a module's codes and scales at once.
    plan_file = FilePlan.safetensors_by_module if plan.recipes else FilePlan.safetensors
    files = {name: plan_file(tensors, output.library) for name, tensors in shards.items()}
    return Files(model, files, documents, copies, [*output.notes, *notes, *_named(left_out)], stored)


def _split(tensors: dict[str, Tensor], most_bytes: int) -> dict[str, dict[str, Tensor]]:
    """Shards by name. A module's tensors stay together, since some loaders read one file for each."""
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        modules[name.rpartition(".")[0]][name] = tensor
    shards: list[dict[str, Tensor]] = [{}]
    size = 0
    for module in sorted(modules, key=natural_key):
        added = sum(tensor.nbytes for tensor in modules[module].values())
        if shards[-1] and (size + added > most_bytes or len(shards[-1]) >= _MOST_TENSORS_A_SHARD):
            shards.append({})
            size = 0
        shards[-1].update(sorted(modules[module].items()))
        size += added
    if len(shards) == 1:
        return {inventory.SINGLE_FILE: shards[0]}
    return {
        f"model-{n:05d}-of-{len(shards):05d}.safetensors": shard for n, shard in enumerate(shards, start=1)
    }


def _index(shards: dict[str, dict[str, Tensor]]) -> bytes:
    total = sum(tensor.nbytes for tensors in shards.values() for tensor in tensors.values())
    weight_map = {name: shard for shard, tensors in shards.items() for name in tensors}
    return json_bytes({"metadata": {"total_size": total}, "weight_map": weight_map})


def _named(left_out: dict[str, str]) -> list[Finding]:
    return [
        Finding("left-out", "info", f"left out: {reason}", tensor=name) for name, reason in left_out.items()
    ]


def _file_size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError as error:
        raise unreadable(path, error) from error

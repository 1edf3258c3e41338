"""A checkpoint's files, opened but not yet understood."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from weighbridge.ir.checkpoint import Json, Origin
from weighbridge.ir.findings import CheckpointError, Finding, UnsupportedError, WeighbridgeError, damaged
from weighbridge.ir.tensor import Tensor
from weighbridge.storage import inventory, limits
from weighbridge.storage.containers.gguf import GgufFile, Metadata, read_gguf
from weighbridge.storage.containers.gguf_splits import choose_model, read_splits
from weighbridge.storage.containers.safetensors import Header, read_header
from weighbridge.storage.hub import snapshots
from weighbridge.storage.hub.listing import Listing, list_files
from weighbridge.storage.inventory import find_name
from weighbridge.storage.own_reports import report_files
from weighbridge.storage.paths import local_path
from weighbridge.storage.side_weights import read_side_weights
from weighbridge.storage.text import is_plain_utf8, read_json, reading

HeaderReader = Callable[[Path], dict[str, Tensor]]
_INDEX_FIX = "The index and the shards come from different saves: fetch both again."


@dataclass(slots=True)
class Source:
    origin: Origin
    config: Json = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    # Every other file that belongs to the model, by relative path.
    files: dict[str, Path] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    # What a `.pt` file holds, where that is more than a flat dict of tensors.
    package: dict[Any, Any] | None = None
    notes: list[Finding] = field(default_factory=list)
    # When a list, damage is collected here and reading goes on with what is left.
    faults: list[Finding] | None = None
    # Tensor values cannot be read, so readers must do without them.
    headers_only: bool = False
    # The libraries that the safetensors files say they are for, such as `pt` or `mlx`.
    libraries: set[str] = field(default_factory=set)
    # Of a GGUF file: its keys, and the block type of each tensor that `tensors` holds as bytes.
    metadata: Metadata | None = None
    encodings: dict[str, str] = field(default_factory=dict)

    @property
    def config_file(self) -> str:
        root = self.origin.root
        return str((root.parent if root in self.origin.weight_files else root) / inventory.CONFIG)

    @contextmanager
    def surviving_damage(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            self.report(error)

    def report(self, error: CheckpointError) -> None:
        if self.faults is None:
            raise error
        self.faults.append(error.finding)


def find_local(location: str | Path) -> Path | None:
    """The file or folder of this name, if there is one. Otherwise the name may be a Hub id."""
    if not str(location).strip():
        raise WeighbridgeError("the path is empty")
    path = local_path(location)
    with reading(location):
        return path if path.exists() else None


def open_source(location: str | Path, faults: list[Finding] | None = None) -> Source:
    """Open a folder, a file or a Hub id (`org/name[/path][@revision]`)."""
    label, path = str(location), find_local(location)
    if path is None:
        return open_listed(list_files(label), faults)
    path = path.absolute()
    if path.is_dir():
        names = inventory.list_files(path)
        return read_listed(Source(Origin(label, path), faults=faults), names, choose_model(label, names))
    source = Source(Origin(label, path.parent), faults=faults)
    if inventory.stands_for_its_folder(path.name, (sibling.name for sibling in path.parent.iterdir())):
        return read_folder(source, inventory.list_files(path.parent))
    return read_listed(source, [], path.name)


def open_listed(listing: Listing, faults: list[Finding] | None = None) -> Source:
    source = Source(listing.origin(snapshots.download(listing)), notes=listing.notes, faults=faults)
    return read_listed(source, list(listing.files), listing.file)


def read_listed(
    source: Source, names: list[str], file: str | None, read_shard: HeaderReader = read_header
) -> Source:
    """Fill `source` from its folder, or from the one `file` in it that is the checkpoint."""
    if file is None:
        return read_folder(source, names, read_shard)
    path = source.origin.root / file
    if inventory.is_gguf(file):
        return read_gguf_model(source, path)
    source.origin = replace(source.origin, root=path, weight_files=(path,))
    return _read_file(source, read_shard)


def _read_split(path: Path) -> GgufFile | None:
    return read_gguf(path) if os.path.lexists(path) else None


def read_gguf_model(
    source: Source, path: Path, read: Callable[[Path], GgufFile | None] = _read_split
) -> Source:
    """Fill `source` from a GGUF file and its fellow splits. The first of them stands for the model."""
    paths = inventory.split_paths(path)
    source.origin = replace(source.origin, root=paths[0], weight_files=tuple(paths))
    content = read_splits(paths, read, source.report) or GgufFile()
    source.metadata, source.tensors, source.encodings = content.metadata, content.tensors, content.encodings
    return source


def read_folder(source: Source, names: list[str], read_shard: HeaderReader = read_header) -> Source:
    """Fill `source` from the files of its folder. `names` may list files that were never downloaded."""
    root = source.origin.root
    if find_name(names, "adapter_config.json") and not find_name(names, inventory.CONFIG):
        raise UnsupportedError(
            f"{source.origin.label} is a LoRA adapter, not a whole model. "
            "Merge it into its base with PEFT's merge_and_unload(), save the result, and use that."
        )
    config_name = find_name(names, inventory.CONFIG)
    if config_name:
        with source.surviving_damage():
            source.config = read_json(root / config_name)
    index_name, shards = _weight_files(source, names)
    weight_map = None
    if index_name:
        with source.surviving_damage():
            weight_map = read_index(root / index_name)
            shards = _indexed_shards(source, weight_map, names, shards)
    for shard in shards:
        with source.surviving_damage():
            is_torch = shard.lower().endswith(inventory.TORCH_SUFFIXES)
            _add_shard(
                source, shard, _read_torch(source, root / shard) if is_torch else read_shard(root / shard)
            )
    if weight_map is not None:
        _check_index(source, weight_map, root / str(index_name))
    source.origin = replace(source.origin, weight_files=tuple(root / shard for shard in shards))
    reports = report_files(root, names)
    source.left_out |= dict.fromkeys(sorted(reports), "a report about the source's files, and no others")
    for name in sorted(set(names) - {config_name, index_name, *shards, *reports}):
        with source.surviving_damage():
            _sort_other_file(source, name, read_shard)
    return source


def _read_file(source: Source, read_shard: HeaderReader) -> Source:
    path = source.origin.root
    with source.surviving_damage():
        if path.suffix.lower() in inventory.TORCH_SUFFIXES:
            source.tensors = _read_torch(source, path)
        else:
            _add_shard(source, path.name, read_shard(path))
        if source.package is None and Path(source.config_file).is_file():
            source.config = read_json(Path(source.config_file))
    return source


def _read_torch(source: Source, path: Path) -> dict[str, Tensor]:
    from weighbridge.storage.containers.torch_reader import read_torch_file

    content = read_torch_file(path)
    if all(isinstance(name, str) and isinstance(value, Tensor) for name, value in content.items()):
        return content
    source.package = content
    return {}


def _weight_files(source: Source, names: list[str]) -> tuple[str | None, list[str]]:
    """The index, if there is one, and the weight files to use in its absence."""
    top_level = [name for name in names if "/" not in name and not inventory.is_training_leftover(name)]
    index, single = find_name(top_level, inventory.INDEX), find_name(top_level, inventory.SINGLE_FILE)
    if single:
        return index, [single]
    shards = [name for name in top_level if name.lower().endswith(".safetensors")]
    shards = [name for name in shards if not inventory.is_duplicate_weights(name)] or shards
    if shards and not index:
        _check_numbering(source, shards)
    if index or shards:
        return index, shards
    if index := find_name(top_level, inventory.TORCH_INDEX):
        return index, []
    if single := find_name(top_level, inventory.TORCH_SINGLE_FILE):
        return None, [single]
    pickles = [name for name in top_level if name.lower().endswith((".pt", ".pth"))]
    return None, pickles if len(pickles) == 1 else []


def _check_numbering(source: Source, shards: list[str]) -> None:
    numbered = [match for name in shards if (match := inventory.SHARD_NAME.match(name))]
    if numbered and len(numbered) < int(numbered[0][3]):
        source.report(
            damaged(
                "shard-missing",
                "shards are missing, and there is no index to name them",
                file=source.origin.root,
                expected=f"{int(numbered[0][3])} shards",
                found=len(numbered),
                fix="Download or copy the model again.",
            )
        )


def read_index(path: Path) -> dict[str, str]:
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        message = "weight_map must map tensor names to file names"
        raise damaged("index-invalid", message, file=path, fix=_INDEX_FIX)
    for shard in set(weight_map.values()):
        parts = PurePosixPath(shard.replace("\\", "/"))
        if parts.is_absolute() or ".." in parts.parts or "\0" in shard or not parts.parts:
            message = "the index names a file outside its folder"
            raise damaged("index-invalid", message, file=path, found=repr(shard), fix=_INDEX_FIX)
    normal = {shard: PurePosixPath(shard).as_posix() for shard in set(weight_map.values())}
    return {name: normal[shard] for name, shard in weight_map.items()}


def _indexed_shards(
    source: Source, weight_map: dict[str, str], names: list[str], unindexed: list[str]
) -> list[str]:
    root, present = source.origin.root, set(names)
    shards = sorted(set(weight_map.values()))
    if unindexed == [inventory.SINGLE_FILE] and inventory.SINGLE_FILE not in shards:
        raise damaged(
            "index-mismatch",
            "the index does not list this file: transformers would load the file, and servers the index",
            file=root / inventory.SINGLE_FILE,
            fix="Delete whichever of the two is stale.",
        )
    for shard in shards:
        if shard not in present:
            message = "the index lists this shard, but it is missing"
            source.report(
                damaged("shard-missing", message, file=root / shard, fix="Download or copy it again.")
            )
    return [shard for shard in shards if shard in present]


def _add_shard(source: Source, shard: str, tensors: dict[str, Tensor]) -> None:
    if len(source.tensors) + len(tensors) > limits.TENSOR_COUNT:
        raise UnsupportedError(
            f"{source.origin.label}: more tensors than the limit of {limits.TENSOR_COUNT:,}"
        )
    for name in sorted(tensors.keys() & source.tensors.keys()):
        source.report(
            damaged(
                "tensor-duplicated",
                "the tensor is in two files",
                found=f"a copy in {Path(source.tensors[name].file or '').name}",
                file=source.origin.root / shard,
                tensor=name,
                fix="Remove the stale file, or save the model again.",
            )
        )
    source.tensors.update(tensors)
    if isinstance(tensors, Header) and tensors.library:
        source.libraries.add(tensors.library)


def _check_index(source: Source, weight_map: dict[str, str], index: Path) -> None:
    paths = {shard: str(source.origin.root / shard) for shard in set(weight_map.values())}
    unread = {fault.file for fault in source.faults or ()}

    def mismatch(name: str, message: str, shard: str | None = None) -> None:
        file = source.tensors[name].file if name in source.tensors else None
        found = file and Path(file).name
        source.report(
            damaged(
                "index-mismatch",
                message,
                file=index,
                tensor=name,
                expected=shard,
                found=found,
                fix=_INDEX_FIX,
            )
        )

    for name, shard in weight_map.items():
        tensor = source.tensors.get(name)
        if (tensor is None or tensor.file not in (None, paths[shard])) and paths[shard] not in unread:
            mismatch(name, "the index places this tensor in a shard which does not hold it", shard)
    for name in sorted(source.tensors.keys() - weight_map.keys()):
        mismatch(name, "the index omits this tensor")


def _sort_other_file(source: Source, name: str, read_shard: HeaderReader) -> None:
    path = source.origin.root / name
    if reason := inventory.reason_to_leave_out(name):
        source.left_out[name] = reason
        return
    if os.path.exists(path) and not path.is_file():
        source.left_out[name] = "not a regular file"
        return
    if "/" not in name and _repeats_the_model(source, path, read_shard):
        source.left_out[name] = "repeats tensors of the model, and no loader reads it"
        return
    if "/" not in name and name.lower().endswith(".safetensors"):
        if inventory.SHARD_NAME.match(name):
            raise damaged("index-mismatch", "the index omits this shard", file=path, fix=_INDEX_FIX)
        message = "holds tensors outside the index, so it counts as a side file and is never converted"
        source.notes.append(Finding("tensors-unindexed", "warning", message, file=name))
    if inventory.is_loaders_json(name) and not is_plain_utf8(path):
        message = "transformers reads this file only as UTF-8 without a byte order mark"
        source.notes.append(Finding("text-encoding", "warning", message, file=name, fix="Save it that way."))
    source.files[name] = path


def _repeats_the_model(source: Source, path: Path, read_shard: HeaderReader) -> bool:
    """Whether a file is a shard of an earlier save, or holds all the model's modules and nothing else."""
    if path.suffix.lower() == ".safetensors":
        names = read_shard(path).keys()
        if inventory.SHARD_NAME.match(path.name):
            return not names.isdisjoint(source.tensors)
    else:
        # Looking inside takes PyTorch, which a file that is far too small does not repay.
        least = sum(tensor.nbytes for tensor in source.tensors.values()) // 2
        if not (inventory.is_weight_file(path.name) and path.is_file() and path.stat().st_size >= least):
            return False
        try:
            names = (read_side_weights(path) or {}).keys()
        except CheckpointError:
            return False  # the audit names the damage
    ours, theirs = ({name.rpartition(".")[0] for name in side} for side in (source.tensors, names))
    # A state dict spells out the head that safetensors leaves to the tie.
    return bool(ours) and ours - {"lm_head"} == theirs - {"lm_head"} and len(theirs) >= len(ours)

"""Opening a checkpoint: its files, its format, and the base model that completes it."""

from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

from weighbridge.formats.adapter import ReadOptions
from weighbridge.formats.common.settings import without_quantization
from weighbridge.formats.common.text_decoder import without_padding
from weighbridge.formats.registry import ADAPTERS, Location, UnreadFormatError, read_checkpoint
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import CheckpointError, Finding, UnsupportedError, WeighbridgeError
from weighbridge.storage.changes import Watch
from weighbridge.storage.containers.kinds import container_of
from weighbridge.storage.source import Source, find_local, open_source

# The format of a checkpoint that no reader could make sense of.
UNKNOWN = "unknown"


class Opener(ExitStack):
    """Opens a checkpoint, its reference and their base alike. What stays on the Hub lasts until it closes.

    Unless `needs_base`, a base that a file names and that cannot be opened is only a finding.
    """

    def __init__(
        self,
        base: Location | Checkpoint | None = None,
        base_biases: bool = True,
        *,
        headers_only: bool = False,
        needs_base: bool = True,
        needs_side_files: bool = True,
    ) -> None:
        super().__init__()
        self._base, self._base_biases = base, base_biases
        self._headers_only, self._needs_base = headers_only, needs_base
        self._needs_side_files = needs_side_files
        self._watches: list[Watch] = []
        # Of every source that the Hub's cache served in place of the Hub.
        self.notes: list[Finding] = []

    def confirm_unchanged(self) -> None:
        """Results and hashes vouch for files only if those stayed as they were when they were opened."""
        for watch in self._watches:
            watch.confirm()

    def open(self, given: Location | Checkpoint) -> Checkpoint:
        return given if isinstance(given, Checkpoint) else self.read(self.source(given))

    def source(self, location: Location, faults: list[Finding] | None = None) -> Source:
        """With a list of `faults`, damage is collected there, now and when the source is read."""
        if self._headers_only and find_local(location) is None:
            return self.remote_source(location, faults)
        source = open_source(location, faults)
        source.headers_only = self._headers_only
        self._watches.append(Watch(source.origin.root))
        return self._noted(source)

    def remote_source(self, hub_id: Location, faults: list[Finding] | None = None) -> Source:
        from weighbridge.storage.hub.remote import open_remote

        return self._noted(self.enter_context(open_remote(str(hub_id), faults)))

    def streamed_source(self, hub_id: Location, destination: Path) -> Source:
        from weighbridge.storage.hub.streaming import open_streamed

        return self._noted(self.enter_context(open_streamed(str(hub_id), destination)))

    def _noted(self, source: Source) -> Source:
        self.notes += (note for note in source.notes if note.code == "hub-unreachable")
        return source

    def read(self, source: Source, reference: Checkpoint | None = None) -> Checkpoint:
        """A dense `reference` completes a state dict or a package that was given no other base.

        If no reader can make sense of a source that collects its faults, the result has only side files.
        """
        base = self._base
        if base is None and source.package is not None and reference and not reference.weights:
            base = reference
        open_base, compared = (
            cache(partial(self._open_base, source, base)),
            reference.config if reference else {},
        )
        options = ReadOptions(open_base, self._base_biases, compared, self._needs_side_files)
        try:
            return read_checkpoint(source, options)
        except CheckpointError as error:
            source.report(error)
        except UnsupportedError as error:
            if not source.faults or isinstance(error, UnreadFormatError):
                raise
            message = "what is left cannot be read"
            source.notes.append(Finding("format-unreadable", "error", message, found=str(error)))
        config, files = without_quantization(source.config), dict(source.files)
        return Checkpoint(UNKNOWN, source.origin, config, {}, {}, side_files=files, notes=source.notes)

    def part_to_compare(self, reference: Checkpoint | None, checkpoint: Checkpoint) -> Checkpoint | None:
        """The reference, without what the checkpoint's format has no room for."""
        if reference is None or checkpoint.format == UNKNOWN:
            return reference
        part = ADAPTERS[checkpoint.format].part_held(reference)
        if container_of(checkpoint.origin.root).holds_tokenizer:
            part = without_padding(part, checkpoint.config.get("vocab_size"))
        for name in sorted(part.left_out.keys() - reference.left_out.keys()):
            message = f"this tensor of the reference is not compared: {part.left_out[name]}"
            self.notes.append(Finding("tensor-lost", "warning", message, tensor=name))
        return part

    def _open_base(
        self, source: Source, given: Location | Checkpoint | None, suggested: str | None
    ) -> Checkpoint | None:
        base = suggested if given is None else given
        if base is None or isinstance(base, Checkpoint):
            return base
        try:
            return read_checkpoint(self.source(base))
        except WeighbridgeError as error:
            fix = "Name it with --base."
            if given is None and not self._needs_base:
                message = "the base model that the file names cannot be opened, so the structure is unchecked"
                source.notes.append(
                    Finding("base-unreachable", "warning", message, found=str(error), fix=fix)
                )
                return None
            if given is not None and source.faults is None:
                raise
            # As a plain error, so that the base's damage is not held against the checkpoint.
            hint = f" {fix}" if given is None else ""
            raise WeighbridgeError(f"the base model cannot be opened: {error}{hint}") from error


def open_checkpoint(
    path: Location | Checkpoint, *, base: Location | Checkpoint | None = None, base_biases: bool = True
) -> Checkpoint:
    """Open a folder, a file or a Hub id (`org/name[/path][@revision]`), whatever its format.

    Only headers and small tensors are read. `base` supplies what a state dict or a package lacks; with
    `base_biases=False`, a state dict's quantized modules stay without biases, as its own runtime has them.
    """
    return Opener(base, base_biases).open(path)

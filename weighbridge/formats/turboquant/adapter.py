"""Reading and writing a dense model with a TurboQuant sidecar."""

from dataclasses import replace

from weighbridge.formats.adapter import Adapter, Output, ReadOptions, Target
from weighbridge.formats.common.reading import Reader
from weighbridge.formats.turboquant.sidecar import cache_sidecar_names
from weighbridge.formats.turboquant.writing import add_sidecars
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.storage.source import Source


class TurboQuant(Adapter):
    name = "turboquant"
    summary = "dense weights, and a sidecar of KV-cache settings"
    stores_dense_only = True
    writes_sidecar = True
    # There are no `own_files`: nothing in a sidecar depends on how the weights are stored.

    def detect(self, source: Source, method: str | None) -> bool:
        return method is None and source.package is None and bool(cache_sidecar_names(source.files))

    def read(self, source: Source, options: ReadOptions) -> Checkpoint:
        # A packed tensor here is the same fault as in a dense model: no config declares it.
        return replace(Reader(source, "dense").finish(), format=self.name)

    def write(self, checkpoint: Checkpoint, target: Target) -> Output:
        output = Output(dict(checkpoint.tensors), checkpoint.config)
        add_sidecars(output, checkpoint, target)
        return output


ADAPTER = TurboQuant()

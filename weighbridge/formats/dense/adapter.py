"""Reading and writing dense checkpoints."""

from weighbridge.formats.adapter import Adapter, Output, ReadOptions, Target
from weighbridge.formats.common.reading import Reader
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.storage.source import Source


class Dense(Adapter):
    name = "dense"
    summary = "bfloat16, float16 or float32 weights"
    stores_dense_only = True

    def detect(self, source: Source, method: str | None) -> bool:
        return method is None and source.package is None

    def read(self, source: Source, options: ReadOptions) -> Checkpoint:
        return Reader(source, self.name).finish()

    def write(self, checkpoint: Checkpoint, target: Target) -> Output:
        return Output(dict(checkpoint.tensors), checkpoint.config)


ADAPTER = Dense()

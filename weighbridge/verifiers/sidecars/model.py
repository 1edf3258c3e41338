"""A sidecar against the model that it describes."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from weighbridge.formats.turboquant.fields import shown
from weighbridge.formats.turboquant.geometry import STALE, Geometry, Shapes, read_geometry, weight_shapes
from weighbridge.formats.turboquant.json_schemas import FUSED, QJL
from weighbridge.formats.turboquant.sidecar import Sidecar
from weighbridge.ir.checkpoint import Checkpoint, Json
from weighbridge.ir.findings import Finding


@dataclass(frozen=True)
class Model:
    """What is at hand of the model that a sidecar describes."""

    config: Json = field(default_factory=dict)
    config_file: str = ""
    checkpoint: Checkpoint | None = None

    @property
    def shapes(self) -> Shapes:
        return weight_shapes(self.checkpoint) if self.checkpoint else {}

    def geometry(self, sidecar: Sidecar) -> Geometry:
        """The sidecar's own word on the head size counts only where tensors can contradict it."""
        head_dim = sidecar.head_dim_override if self.checkpoint else None
        return read_geometry(self.config, self.config_file, self.shapes, head_dim)


def config_findings(sidecar: Sidecar, geometry: Geometry) -> Iterator[Finding]:
    document = sidecar.document
    expected = {}
    if sidecar.kind is FUSED:
        if geometry.modules is None:
            expected["eligible_layers"] = geometry.eligible_layers
        if geometry.architectures and document["architecture"] not in geometry.architectures:
            message = "the class is not the config's; a multimodal model does load under another"
            classes, found = shown(geometry.architectures), shown(document["architecture"])
            yield Finding(
                "sidecar-architecture", "warning", message, sidecar.file, "architecture", classes, found
            )
    if sidecar.kind is QJL:
        # Keys and values, at two bytes a channel.
        dense_bytes = geometry.attention_layers * geometry.kv_heads * geometry.head_dim * 4
        expected |= {
            "n_full_attention_layers": geometry.attention_layers,
            "kv_bytes_per_token_baseline": dense_bytes,
        }
    yield from geometry.mismatches(sidecar, **expected)


def tensor_findings(sidecar: Sidecar, geometry: Geometry, checkpoint: Checkpoint) -> Iterator[Finding]:
    yield from geometry.projection_findings()
    if (
        sidecar.kind is FUSED
        and (declared := sidecar.document["eligible_layers"]) != geometry.eligible_layers
    ):
        message = "the sidecar does not match the number of attention modules in the weights"
        expected, found = str(geometry.eligible_layers), str(declared)
        yield Finding(
            "sidecar-geometry", "error", message, sidecar.file, "eligible_layers", expected, found, STALE
        )
    if checkpoint.weights:
        message = "the sidecar's own library expects dense weights, and these are quantized"
        fix = "weighbridge.load_model runs the two together; `--to turboquant` writes dense weights."
        yield Finding(
            "sidecar-quantized-weights", "warning", message, sidecar.file, found=checkpoint.format, fix=fix
        )


def polarquant_findings(sidecar: Sidecar, shapes: Shapes) -> Iterator[Finding]:
    """PolarQuant's sidecar has no geometry. It counts what it changed, which the model must at least have."""
    sizes = [shape[0] * shape[1] for shape in shapes.values() if len(shape) == 2]
    # A tied head is quantized, and counted, without being stored.
    head = [] if sidecar.document["recipe"]["skip_lm_head"] else [max(sizes, default=0)]
    for key, most in (("n_layers_quantized", len(sizes + head)), ("n_params_quantized", sum(sizes + head))):
        if sidecar.document[key] > most:
            message, found = "the sidecar counts more than the weights hold", str(sidecar.document[key])
            yield Finding("sidecar-geometry", "error", message, sidecar.file, key, f"at most {most}", found)

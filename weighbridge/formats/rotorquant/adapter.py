"""RotorQuant packages, and what they can hold."""

from dataclasses import asdict

from weighbridge.families import family_of
from weighbridge.formats.adapter import Adapter, Output, ReadOptions, Site, Target
from weighbridge.formats.common.base_model import embedding_name, weight_shape
from weighbridge.formats.rotorquant.reading import HEAD_WEIGHT, read_package
from weighbridge.formats.rotorquant.records import Recipe, write_record
from weighbridge.formats.rotorquant.stream import BITS
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import RefusedError
from weighbridge.ir.scheme import CODEBOOK3, Scheme
from weighbridge.storage.source import Source


class RotorQuant(Adapter):
    name = "rotorquant"
    summary = "3 bit codebook weights under a 3 x 3 rotation, in one .pt file"
    destinations = ("file",)
    sharing = "model"
    sharing_required = True
    holds_embeddings = True
    holds_head = True
    default_scheme = "rotorquant"

    def detect(self, source: Source, method: str | None) -> bool:
        keys = source.package or {}
        return "passthrough" in keys or ("quantized" in keys and "model_id" in keys)

    def read(self, source: Source, options: ReadOptions) -> Checkpoint:
        return read_package(source, options, self.name)

    def objection(self, scheme: Scheme, site: Site) -> str | None:
        transform = scheme.input_transform
        if scheme.element != CODEBOOK3 or not scheme.centered or scheme.zero:
            return f"RotorQuant holds 3-bit indices into a codebook, with centers, not {scheme.element}"
        if scheme.output_transform or (transform and (transform.name != "rotor" or not transform.recipe)):
            return "RotorQuant has no transform but its own rotor"
        if scheme.granularity != "group":
            return "RotorQuant has a scale for each block of a row, with one block size for the package"
        if scheme.reordered:
            return "RotorQuant has no g_idx, and these columns are really reordered"
        if scheme.global_scale:
            return "RotorQuant has no global scale"
        # Weights under a rotor come from a package, whose scales stay as they are.
        if scheme.scale_dtype != "F16" and transform is None:
            return "RotorQuant's runtime computes with float16 scales"
        return None

    def write(self, checkpoint: Checkpoint, target: Target) -> Output:
        if not target.model_id:
            raise RefusedError(
                "a RotorQuant package names the model that supplies its config and tokenizer. "
                "Give that model's Hub id with --model-id."
            )
        weights = checkpoint.weights
        recipe, *others = {_recipe(weight.scheme) for weight in weights.values()} or {Recipe()}
        if others:
            raise RefusedError(
                "a RotorQuant package has one block size and one rotor seed, and these layers differ"
            )
        passthrough = dict(checkpoint.tensors)
        # A state dict lists a tied head too. It shares the embedding's storage, so it costs nothing.
        embedding = passthrough.get(embedding_name(checkpoint) or "")
        if embedding and family_of(checkpoint.config).ties_head and not weight_shape(checkpoint, HEAD_WEIGHT):
            passthrough[HEAD_WEIGHT] = embedding
        package = {
            "model_id": target.model_id,
            "bits": BITS,
            **asdict(recipe),
            "lowrank_rank": max((weight.scheme.residual_rank for weight in weights.values()), default=0),
            "rowwise": True,
            "quantized": {
                f"{module}.weight": write_record(weight, recipe) for module, weight in weights.items()
            },
            "passthrough": passthrough,
        }
        return Output(package=package)


def _recipe(scheme: Scheme) -> Recipe:
    if scheme.input_transform is None or scheme.input_transform.recipe is None:
        return Recipe(scheme.cell_columns, rotor_angle_scale=0.0)
    seed, angle_scale = scheme.input_transform.recipe
    return Recipe(scheme.cell_columns, seed, float(angle_scale))


ADAPTER = RotorQuant()

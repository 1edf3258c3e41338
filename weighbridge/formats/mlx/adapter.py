"""Reading and writing the folders of mlx-lm, quantized or not."""

from collections.abc import Mapping
from dataclasses import replace

from weighbridge.families import Family
from weighbridge.families.mlx import REQUIRED, mlx_entries, mlx_entry
from weighbridge.formats.adapter import Adapter, Output, ReadOptions, Site, Target, extras_objection
from weighbridge.formats.common.settings import KnownKeys, Settings
from weighbridge.formats.mlx import conventions
from weighbridge.formats.mlx.model_settings import in_spelling_of, mismatches, spelled
from weighbridge.formats.mlx.modes import AFFINE_BITS, AFFINE_GROUPS, FLOAT_MODES, KEY
from weighbridge.formats.mlx.places import homeless
from weighbridge.formats.mlx.reading import read_folder
from weighbridge.formats.mlx.writing import lay_out
from weighbridge.ir.checkpoint import Checkpoint, Json
from weighbridge.ir.dtypes import CONFIG_NAMES
from weighbridge.ir.findings import UnsupportedError
from weighbridge.ir.scheme import Scheme
from weighbridge.ir.tensor import Tensor
from weighbridge.storage.source import Source


class Mlx(Adapter):
    name = "mlx"
    summary = "Folders for mlx-lm on Apple silicon: affine integers, MXFP4, MXFP8, NVFP4, or unquantized"
    methods = ("mlx",)
    # Any module's name may be a key, so the reader sorts them itself.
    known_keys = KnownKeys("*")
    model_types = tuple(mlx_entries())
    holds_unquantized = True
    holds_embeddings = True
    holds_head = True
    packs_any_matrix = True
    default_scheme = "w4a16-g64-asym"
    # MLX's names for its modes, which leave the activations alone.
    scheme_aliases = tuple((mode, f"{mode}a16") for mode in FLOAT_MODES)

    def detect(self, source: Source, method: str | None) -> bool:
        if method is not None or source.package is not None:
            return method in self.methods
        section = source.config.get(KEY)
        return self.name in source.libraries or (isinstance(section, Mapping) and _is_mode(section))

    def recognizes(self, settings: Settings) -> bool:
        return _is_mode(settings.values) and "mode" in settings.values

    def read(self, source: Source, options: ReadOptions) -> Checkpoint:
        entry = mlx_entry(source.config)
        if entry is None:
            raise UnsupportedError(
                f"{source.config_file}: this is an MLX folder, and {self._without_entry(source.config)}. "
                "Use the model's Hugging Face release."
            )
        if source.config.get("model_file") is not None:
            raise UnsupportedError(
                f"{source.config_file}: model_file is not supported: only that code knows the tensors"
            )
        checkpoint = read_folder(source, entry, self.name)
        checkpoint.config = in_spelling_of(options.compared_config, checkpoint.config, entry)
        return checkpoint

    def model_objection(self, config: Json) -> str | None:
        entry = mlx_entry(config)
        if entry is None:
            return self._without_entry(config)
        wrong = [each for each in mismatches(spelled(config, entry), entry) if each.applied != REQUIRED]
        return f"no config makes mlx-lm build this model: {wrong[0]}" if wrong else None

    def part_held(self, model: Checkpoint) -> Checkpoint:
        entry = mlx_entry(model.config)
        if entry is None or not (names := homeless(model, entry)):
            return model
        left_out = dict.fromkeys(names, "mlx-lm has no place for it, and would not load the folder")
        return replace(
            model,
            weights={module: weight for module, weight in model.weights.items() if module not in left_out},
            tensors={name: tensor for name, tensor in model.tensors.items() if name not in left_out},
            left_out=model.left_out | left_out,
        )

    def stored_offset(self, family: Family, name: str, tensor: Tensor) -> int:
        entry = mlx_entries().get(family.model_type)
        return conventions.norm_shift(entry, family, name, tensor) if entry else 0

    def objection(self, scheme: Scheme, site: Site) -> str | None:
        if extra := extras_objection(self.name, scheme, centers=True):
            return extra
        if scheme.global_scale:
            return "mlx-lm has no place for a global scale, and folding it in would change the other scales"
        if scheme.element.kind == "float":
            if replace(scheme, activations=None, output_activations=None) not in FLOAT_MODES.values():
                return f"of the float schemes, MLX has only {', '.join(FLOAT_MODES)}"
        elif scheme.element.bits not in AFFINE_BITS[1:]:
            return f"no MLX integers of {scheme.element.bits} bits are written"
        elif scheme.cell_rows != 1 or scheme.cell_columns not in AFFINE_GROUPS:
            return f"MLX has groups of {', '.join(map(str, AFFINE_GROUPS))} columns"
        elif scheme.zero and not scheme.is_affine:
            return "MLX has centers in place of zero points"
        elif scheme.scale_dtype != site.target.dtype:
            return f"with scales that are not {CONFIG_NAMES[site.target.dtype]}, MLX would compute in float32"
        if site.columns % scheme.cell_columns:
            return f"groups of {scheme.cell_columns} do not divide the {site.columns} columns"
        return None

    def write(self, checkpoint: Checkpoint, target: Target) -> Output:
        entry = mlx_entries()[checkpoint.config["model_type"]]
        return Output(*lay_out(checkpoint, entry, target.dtype), library=self.name)

    def _without_entry(self, config: Json) -> str:
        found = repr(config.get("model_type"))[:60]
        return (
            f"how mlx-lm stores the model type {found} is not known. It is for {', '.join(self.model_types)}"
        )


def _is_mode(section: Mapping[str, object]) -> bool:
    return "bits" in section and "group_size" in section


ADAPTER = Mlx()

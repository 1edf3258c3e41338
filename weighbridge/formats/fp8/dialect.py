"""The ways in which FP8 checkpoints spell the same weights. Loaders take only some, so a source's is kept."""

from dataclasses import dataclass
from typing import Literal

from weighbridge.ir.checkpoint import Dialect, Json
from weighbridge.ir.scheme import Scheme

FBGEMM, MXFP8 = "fbgemm_fp8", "mxfp8"
CAP = "activation_scale_ub"
SCALE_NAMES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")
INPUT_SCALE_NAMES = ("input_scale", "activation_scale", "qscale_act")


@dataclass(frozen=True, slots=True)
class Fp4Experts:
    """How MXFP4 experts are stored beside the FP8 layers, and the setting that declares them."""

    setting: tuple[str, str] = ("expert_dtype", "fp4")
    code_dtype: str = "I8"
    scale_name: str = "scale"
    scale_dtype: str = "F8_E8M0"


@dataclass(frozen=True, slots=True)
class Fp8Dialect(Dialect):
    # The defaults are the names that vLLM and SGLang read.
    block_scale: str = "weight_scale_inv"
    tensor_scale: str = "weight_scale"
    mx_scale: str = "weight_scale"
    input_scale: str = "input_scale"
    # Besides float32, which every loader takes.
    scale_dtypes: frozenset[str] = frozenset()
    promises_powers_of_two: bool = False
    # None: as the model's family stores them.
    experts: Literal["split", "stacked"] | None = None
    fp4_experts: Fp4Experts | None = None
    # Whether `expert_dtype` is also a key of the model's own config.
    repeats_expert_dtype: bool = False
    # Set for fbgemm_fp8, the only spelling with a scale for each row.
    activation_cap: float | None = None

    def untranslatable(self) -> dict[str, str]:
        if self.activation_cap is None:
            return {}
        return {CAP: "no other format caps a token's peak before it scales the activations"}

    def activation_settings(self) -> dict[str, float]:
        return {} if self.activation_cap is None else {CAP: self.activation_cap}


def scale_field(scheme: Scheme) -> str:
    if scheme.is_microscaled:
        return "mx_scale"
    return "block_scale" if scheme.cell_columns else "tensor_scale"


_DEEPSEEK_V4 = Fp8Dialect(block_scale="scale", fp4_experts=Fp4Experts(), repeats_expert_dtype=True)
# The model types whose loaders need, or both take, other names than the usual ones.
_USUAL = {
    "deepseek_v4": _DEEPSEEK_V4,
    "deepseek_v41": _DEEPSEEK_V4,
    "minimax_m3_vl": Fp8Dialect(mx_scale="weight_scale_inv"),
    "mistral3": Fp8Dialect(tensor_scale="weight_scale_inv", input_scale="activation_scale"),
}


def usual_dialect(config: Json) -> Fp8Dialect:
    return _USUAL.get(str(config.get("model_type")), Fp8Dialect())

"""Golden checkpoints: the few in `tests/data`, and the full set where it is at hand."""

import os
import shutil
from pathlib import Path

import pytest

DATA = Path(__file__).parents[1] / "data"
FULL_SET = Path(os.environ.get("WEIGHBRIDGE_FIXTURES", Path(__file__).parents[3] / "shared" / "fixtures"))
# The folders that hold quantized checkpoints in formats that Weighbridge reads.
_QUANTIZED = (
    "compressed-tensors/*",
    "gguf-mlx/mlx-*-affine4",
    "gguf-mlx/mlx-*-mixed",
    "gguf-mlx/mlx-*-nvfp4",
    "gptq-awq/*",
    "humming/legacy_checkpoint/*",
    "nvfp4/*",
    "vendor/auto-round-*",
    "vendor/bnb-*",
    "vendor/fbgemm-*",
    "vendor/fp8-*",
    "vendor/modelopt-*",
    "vendor/mxfp4-*",
)
# Those that Humming's format cannot hold without loss, under a word of the refusal.
_NOT_FOR_HUMMING = {
    "KV-cache": "*/fp8-*static-kv",
    "FP4 activations": """*/mxfp4 */nvfp4-w4a4 */modelopt-nvfp4* */modelopt-mxfp4
        */modelopt-mixed-moe */*-nvfp4-hadamard* */wush-*-identity.pt */wush-mxfp4-hadamard.pt
        */wush-*-calibrated""",
    "not known to run": "*/mxfp8 */modelopt-mxfp8 */fp8-stacked-*",
    "input transform": """*/transform-hadamard-w4a16 */*-perblock* */wush-variants.pt */modelopt-w4a16-awq
        rotorquant/*""",
    "g_idx": "*/*-gidx */*-descact",
    "codebooks": "*/bnb-nf4-* */bnb-fp4-*",
    "caps a token's peak": "*/fbgemm-fp8",
    "multiple of 32 columns": "*/modelopt-fp8-gemma4-split",
}


def find(pattern):
    """Every fixture whose relative path matches a glob, once each."""
    found = {path.relative_to(root): path for root in (FULL_SET, DATA) for path in root.glob(pattern)}
    return [found[name] for name in sorted(found)]


def fixture(name):
    """One fixture. A test that needs one outside `tests/data` is skipped without the full set."""
    for root in (DATA, FULL_SET):
        if (root / name).exists():
            return root / name
    return pytest.skip(f"needs the fixture {name}")


def writable_copy(name, folder):
    source = fixture(name) if isinstance(name, str) else name
    target = folder / source.name
    if source.is_file():
        return Path(shutil.copyfile(source, target))
    shutil.copytree(source, target, copy_function=shutil.copyfile)
    for parent, _, _ in os.walk(target):
        os.chmod(parent, 0o755)
    return target


def base_of(path):
    """The base model that a state dict or a package needs, and None for a whole checkpoint."""
    return fixture(f"{path.parent.name}/base") if path.suffix == ".pt" else None


def humming_objection(path):
    return next(
        (word for word, globs in _NOT_FOR_HUMMING.items() if any(map(path.match, globs.split()))), None
    )


def checkpoints():
    """Every quantized checkpoint among the fixtures."""
    configs = [path for pattern in _QUANTIZED for path in find(f"{pattern}/config.json")]
    return [path.parent for path in configs if path.parent.name != "base"] + find("*/*.pt")

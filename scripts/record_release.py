"""Write what this release stores, for every later one to open: `python -m scripts.record_release FOLDER`.

FOLDER is a new one under tests/data/released. `tests/test_released.py` takes it in, and it never changes.
"""

import json
import sys
from contextlib import chdir, redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import weighbridge
from scripts.public_surface import public_surface
from tests.support.checkpoints import dense_llama, weights_digest
from tests.support.fixtures import DATA
from tests.support.models import save_model
from weighbridge.cli.main import run
from weighbridge.formats.registry import writable_formats

CT = "compressed-tensors"
# By destination, which is named after its format. Every format that can be written must have one.
SCHEMES = {
    "awq": "w4a16-g32-asym",
    CT: "w4a16-g32",
    "dense": None,
    "fp8": "fp8-block",
    "gguf.gguf": "q4_0",
    "gptq": "w4a16-g32",
    "humming": "w3a16-g32",
    "mlx": "w4a16-g32-asym",
    "modelopt": "nvfp4",
    "mxfp4": "mxfp4",
    "nvfp4.pt": "nvfp4",
    "rotorquant.pt": "rotorquant-g32",
    "turboquant": None,
}
DENSE = "checkpoints/dense"
# Every key that a policy can have.
POLICY = """\
schema_version = 1
required_checks = ["audit", "weights", "forward"]
min_fidelity = "rounded"
fail_on_warnings = false
editable_files = ["README.md", "assets/*"]

[backends]
forward = "cpu"

[min_coverage]
forward = 0.5

[limits]
weights.relative_error.max = 1e-6

[limits_by_bits.4]
weights.relative_error.max = 0.5

[[waivers]]
code = "tensor-lost"
reason = "This release ships without multi-token prediction."
"""


def print_to(name: str, *command: str) -> None:
    with open(name, "w", encoding="utf-8") as file, redirect_stdout(file):
        assert run(list(command)) == 0


def write_checkpoints(scratch: Path) -> None:
    """One in each format, with what `inspect` and `open` make of it."""
    names = {Path(name).stem: name for name in SCHEMES}
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sources = {
        "dense": dense_llama(scratch / "dense", layers=1, hidden=64, inner=64),
        "gguf": save_model(scratch / "with-tokenizer", tokenizer=True, **small),
        "mxfp4": save_model(
            scratch / "experts", "gpt_oss", vocab_size=32, layer_types=["full_attention"], **small
        ),
    }
    digests = {}
    for to in sorted(writable_formats(), key=lambda name: name != "dense"):
        path, scheme = f"checkpoints/{names[to]}", SCHEMES[names[to]]
        report = weighbridge.convert(sources.get(to, DENSE), path, to, scheme=scheme, model_id="org/model")
        assert report.passed, to
        base = DENSE if path.endswith(".pt") else None
        digests[names[to]] = weights_digest(weighbridge.open(path, base=base))
    Path("weights.json").write_text(json.dumps(digests, indent=2) + "\n")
    print_to("inspect.json", "inspect", f"checkpoints/{CT}", "--json")


def write_reports() -> None:
    """One of each command, and of each kind of check."""
    path, cache = f"checkpoints/{CT}", "checkpoints/turboquant"
    again = {"scheme": SCHEMES[CT], "runtime": "vllm", "overwrite": True}
    calls = {
        "convert": partial(weighbridge.convert, DENSE, path, CT, **again),
        "audit": partial(weighbridge.audit, path, runtime="transformers"),
        "many": partial(weighbridge.audit, [path, DENSE]),
        "lossy": partial(weighbridge.verify, path, DENSE, checks="audit,weights,model", max_tokens=128),
        "kv": partial(weighbridge.verify, cache, checks="audit,kv", max_tokens=64),
        "failed": partial(weighbridge.verify, path, "checkpoints/humming", checks="weights"),
    }
    for name, call in calls.items():
        file = Path(f"reports/{name}.json")
        assert call(report=file).passed == (name != "failed"), name
        # A finding names its file by the whole path.
        file.write_text(file.read_text(encoding="utf-8").replace(f"{Path.cwd()}/", ""), encoding="utf-8")
    print_to("quantized.toml", "gate", "--print-policy", "quantized")


def write_gated_release() -> None:
    """This layer's global scale comes back from Humming only through the provenance file."""
    weighbridge.convert(DATA / "released" / "v1" / "source", "source", CT)
    weighbridge.convert("source", "model", "humming")
    weighbridge.verify("model", "source", checks="audit,weights,forward", backend="cpu", report="report.json")
    Path("policy.toml").write_text(POLICY)
    assert weighbridge.gate("report.json", "model", policy="policy.toml").passed


def main(folder: Path) -> None:
    folder.mkdir()
    # Relative paths keep this machine's folders out of the reports.
    with TemporaryDirectory() as scratch, chdir(folder):
        Path("surface.txt").write_text("\n".join(public_surface()) + "\n")
        write_checkpoints(Path(scratch))
        write_reports()
        write_gated_release()


if __name__ == "__main__":
    main(Path(sys.argv[1]))

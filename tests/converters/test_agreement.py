"""`convert` and a later `verify` agree on the verdict and the fidelity, for every pair of formats."""

import os
import random
from contextlib import suppress
from functools import cache
from itertools import product

import pytest

import weighbridge
from scripts.tiny_models import tiny_model
from tests.support.checkpoints import codes_of, dense_llama
from weighbridge.formats.registry import ADAPTERS, writable_formats
from weighbridge.ir.dtypes import CONFIG_NAMES
from weighbridge.storage.containers.kinds import CONTAINERS

SCHEMES = [
    "w2a16-g64",
    "w3a16-g64",
    "w4a16-g64",
    "w4a16-g32-asym",
    "w8a16-channel",
    "w8a8",
    "w4a8-g128",
    "fp8",
    "fp8-block",
    "fp8a16",
    "fp8a16-tensor",
    "nvfp4",
    "nvfp4a16",
    "mxfp4",
    "mxfp4a16",
    "mxfp8",
    "mxfp8a16",
    "rotorquant",
]
DRAWS = 2 * int(os.environ.get("WEIGHBRIDGE_FUZZ", "1"))


def destination(folder, name, rng):
    folder.mkdir(parents=True, exist_ok=True)
    return folder / (CONTAINERS[rng.choice(ADAPTERS[name].destinations)].staged_file or "out")


def convert(source, output, to, **options):
    # The other sidecar's library does not run gpt-oss.
    needed = {"rotorquant": {"model_id": "org/base"}, "turboquant": {"sidecar": "turbokv"}}
    return weighbridge.convert(source, output, to, **needed.get(to, {}), **options)


def with_least_consent(source, output, to, scheme, options):
    """A scheme that the target cannot hold is given up."""
    for tried, flags in product(dict.fromkeys([scheme, None]), ({"exact": True}, {}, {"allow_lossy": True})):
        with suppress(weighbridge.RefusedError):
            return convert(source, output, to, scheme=tried, **options, **flags), {"scheme": tried, **flags}
    raise AssertionError(f"{source} cannot be converted to {to}")


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return dense_llama(tmp_path_factory.mktemp("dense"), layers=1, inner=128)


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "intermediate_size": 128}
    folder = tmp_path_factory.mktemp("gpt-oss")
    tiny_model("gpt_oss", num_local_experts=2, **sizes).bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def source_in(tmp_path_factory):
    """Gives a model in a format, under one of the schemes that the format holds."""

    @cache
    def under(original, name, scheme):
        path = destination(tmp_path_factory.mktemp(name), name, random.Random(f"{name} {scheme}"))
        include = "experts" if scheme and "gpt-oss" in original.name else None
        with suppress(weighbridge.RefusedError):
            convert(original, path, name, scheme=scheme, include=include, allow_lossy=True, verify=False)
        return path

    def draw(original, name, rng):
        schemes = [None] if ADAPTERS[name].stores_dense_only else rng.sample(SCHEMES, len(SCHEMES))
        return next((scheme, path) for scheme in schemes if (path := under(original, name, scheme)).exists())

    return draw


@pytest.mark.parametrize(("name", "to"), list(product(writable_formats(), repeat=2)))
def test_convert_and_verify_agree(request, tmp_path, source_in, name, to):
    only_experts = ADAPTERS[name].holds_only_experts or ADAPTERS[to].holds_only_experts
    dense, rng = (
        request.getfixturevalue("gpt_oss" if only_experts else "dense"),
        random.Random(f"{name} {to}"),
    )
    disagreements = []
    for draw in range(DRAWS):
        (had, source), output = source_in(dense, name, rng), destination(tmp_path / str(draw), to, rng)
        options = {"base": dense, "dtype": CONFIG_NAMES.get(rng.choice([None, *ADAPTERS[to].model_dtypes]))}
        scheme = None if ADAPTERS[to].stores_dense_only or draw % 2 == 0 else rng.choice(SCHEMES)
        written, consent = with_least_consent(source, output, to, scheme, options)
        assert written.passed and (written.fidelity == "exact") == ("exact" in consent), (had, consent)
        checked = weighbridge.verify(
            output,
            weighbridge.open(source, base=dense),
            checks="audit,weights",
            allow_lossy=bool(consent.get("allow_lossy") or consent["scheme"]),
            base=dense,
        )
        if (checked.verdict, checked.fidelity) != (written.verdict, written.fidelity):
            found = (written.fidelity, checked.fidelity, codes_of(checked))
            disagreements.append((had, output.name, options["dtype"], consent, *found))
    assert disagreements == []


@pytest.mark.parametrize(("scheme", "to"), [("nvfp4a16", "nvfp4"), ("fp8a16", "modelopt")])
def test_gained_activation_quantization_runs_but_is_not_exact(tmp_path, dense, scheme, to):
    source, output, report = tmp_path / "source", tmp_path / "out", tmp_path / "report.json"
    weighbridge.convert(dense, source, "humming" if to == "nvfp4" else "compressed-tensors", scheme=scheme)
    with pytest.raises(weighbridge.RefusedError, match="gains activation quantization"):
        weighbridge.convert(source, output, to, exact=True)
    assert weighbridge.convert(source, output, to, dry_run=True).fidelity == "lossy"
    for run in (
        lambda: weighbridge.convert(source, output, to, report=report),
        lambda: weighbridge.verify(output, source, checks="audit,weights", report=report),
    ):
        assert run().fidelity == "lossy"
        assert {finding.code for finding in weighbridge.gate(report, output).findings} == {"fidelity-too-low"}

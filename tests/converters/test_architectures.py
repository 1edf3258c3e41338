"""A seeded sample of the architectures. `make conformance` takes more."""

import random

import pytest

from scripts.tiny_models import model_types
from tests.support.round_trip import built_small, round_trip


@pytest.mark.parametrize("model_type", random.Random(0).sample(model_types(), 12))
def test_an_architecture_quantizes_and_comes_back_or_is_refused_truly(tmp_path, model_type):
    round_trip(built_small(model_type, tmp_path / "source"), tmp_path)

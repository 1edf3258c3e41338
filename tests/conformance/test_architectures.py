"""The architectures that the installed transformers builds small. `-s` prints what became of each."""

import pytest

from scripts.tiny_models import model_types
from tests.conformance.sample import sampled
from tests.support.round_trip import built_small, round_trip

pytestmark = pytest.mark.conformance


@pytest.mark.parametrize("model_type", sampled(model_types()))
def test_an_architecture_quantizes_and_comes_back_or_is_refused_truly(tmp_path, model_type):
    print(f"\n{model_type}: {round_trip(built_small(model_type, tmp_path / 'source'), tmp_path)}")

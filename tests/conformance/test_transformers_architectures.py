"""`audit --runtime transformers` against a real load and forward pass, in every architecture."""

import pytest

from scripts.tiny_models import model_types, save_tiny_model
from tests.conformance.sample import sampled
from tests.support.transformers_trials import architecture_trials, assert_agreement

pytestmark = pytest.mark.conformance

# transformers does not find the tensors that it saved itself, which only the dry load can know.
NOT_LOADED_AS_SAVED = ("shieldgemma2",)


@pytest.mark.parametrize("model_type", sampled(model_types()))
def test_the_audit_says_how_the_real_load_ends(model_type, tmp_path):
    try:
        source = save_tiny_model(model_type, tmp_path / "source")
    except Exception as error:
        pytest.skip(f"transformers cannot build a small {model_type}: {str(error)[:80]}")
    for scheme, result in architecture_trials(source, tmp_path).items():
        print(f"\n{model_type} {scheme}: {result.real or 'runs'}")
        if model_type in NOT_LOADED_AS_SAVED:
            assert bool(result.audit) == bool(result.real)
        else:
            assert_agreement(result)

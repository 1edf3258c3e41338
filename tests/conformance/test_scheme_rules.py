"""Every format and scheme that we write, in each real loader and on each GPU. `-s` prints the counts."""

import pytest

from tests.conformance import corpus
from tests.conformance.agreement import assert_agreement

pytestmark = pytest.mark.conformance


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("schemes")
    written = (
        corpus.convert(case, corpus.source_of(case.model, root), root) for case in corpus.scheme_cases()
    )
    return list(filter(None, written))


@pytest.mark.parametrize("gpu", ["h100", "a100", "b200"])
@pytest.mark.parametrize("runtime", ["vllm", "sglang"])
def test_the_audit_agrees_with_a_server(folders, runtime, gpu):
    assert_agreement(runtime, gpu, folders)


def test_the_audit_agrees_with_humming(folders):
    assert_agreement("humming", "h100", folders)

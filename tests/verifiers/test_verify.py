"""A run passes only if everything that was asked for ran."""

import pytest

from tests.support.checkpoints import dense_llama


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--checks", "audit,forward"), "forward: the checkpoint has no quantized modules"),
        (("--checks", "weights,kv"), "could not run (kv: "),
        (("--text", "sample.txt"), "the model or kv check"),
        (("--checks", "weights", "--max-tokens", "64"), "--max-tokens applies to"),
        (("--checks", "weights", "--tensor-parallel", "2"), "--tensor-parallel applies to"),
        (("--checks", "audit", "--layers", "q_proj"), "--layers applies to"),
        (("--checks", "model", "--backend", "triton"), "--backend applies to"),
    ],
)
def test_what_was_asked_for_and_did_not_run_is_an_error(cli, tmp_path, flags, message):
    dense = dense_llama(tmp_path / "dense", layers=1)
    code, _, errors = cli("verify", dense, "--against", dense, *flags)
    assert code == 2 and message in errors


def test_a_failure_is_reported_though_another_check_could_not_run(cli, tmp_path):
    first, second = (dense_llama(tmp_path / str(seed), layers=1, seed=seed) for seed in (0, 1))
    assert cli("verify", first, "--against", second, "--checks", "weights,forward")[0] == 1

import threading

import pytest
import torch

from tests.support.models import (
    ARCHITECTURES,
    dense_twin,
    relative_error,
    save_model,
    some_tokens,
    with_random_codes,
)
from weighbridge import WeighbridgeError
from weighbridge.inference.blocks import BlockRunner
from weighbridge.inference.linear import PackedLinear

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("llama"), num_hidden_layers=3)
    return with_random_codes(folder, lambda name: "mlp" in name)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logits_are_those_of_the_whole_model(architecture, tmp_path):
    folder = save_model(tmp_path / "model", architecture)
    checkpoint = with_random_codes(folder, embeddings=True)
    whole = dense_twin(checkpoint, tmp_path / "twin")
    windows = [*some_tokens(3, 12), *some_tokens(1, 7)]
    with BlockRunner(checkpoint, windows, device=CPU, batch_tokens=24) as runner:
        assert [tuple(batch.shape) for batch in runner.batches] == [(2, 12), (1, 12), (1, 7)]
        for tokens, logits in zip(runner.batches, runner.logits(), strict=True):
            assert relative_error(logits, whole(tokens).logits) < 1e-4


def test_only_one_block_is_in_memory(checkpoint):
    with BlockRunner(checkpoint, list(some_tokens()), device=CPU) as runner:
        model, seen = runner.assembly.model, []
        for block in runner.blocks():
            held = [name for name, value in model.named_parameters() if value.numel()]
            held += [name for name, module in model.named_modules() if isinstance(module, PackedLinear)]
            assert [name for name in held if not name.startswith(block)] == ["model.norm.weight"]
            assert len(held) == 10
            seen.append(block)
    assert seen == [f"model.layers.{index}" for index in range(3)]


def test_a_rehearsal_moves_nothing_and_a_changed_block_feeds_the_next(checkpoint, tmp_path):
    whole, tokens = dense_twin(checkpoint, tmp_path / "twin"), some_tokens()
    first_output = whole(tokens, output_hidden_states=True).hidden_states[1]
    with BlockRunner(checkpoint, list(tokens), device=CPU) as runner:
        for block in runner.blocks():
            if block.endswith(".0"):
                assert max(relative_error(runner.rehearse(0), first_output) for _ in range(2)) < 1e-4
            for model in (whole, runner.assembly.model):
                model.get_parameter(f"{block}.self_attn.o_proj.weight").mul_(2)
        assert relative_error(next(runner.logits()), whole(tokens).logits) < 1e-4


def test_an_error_leaves_no_thread_behind(checkpoint):
    before = threading.active_count(), torch.get_num_threads()
    with (
        pytest.raises(KeyError),
        BlockRunner(checkpoint, list(some_tokens(4)), device=CPU, batch_tokens=1) as runner,
    ):
        raise KeyError(next(runner.blocks()))
    assert (threading.active_count(), torch.get_num_threads()) == before


def test_tokens_outside_the_vocabulary_are_refused(checkpoint):
    with pytest.raises(WeighbridgeError, match="another model's"):
        BlockRunner(checkpoint, [torch.tensor([1, 5000])], device=CPU)

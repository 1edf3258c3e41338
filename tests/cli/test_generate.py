import pytest
import torch
import transformers

from tests.support import fixtures
from tests.support.models import save_model, save_tokenizer
from weighbridge.reports.printable import printable

TEMPLATE = "{% for message in messages %}[{{ message.content }}]{% endfor %}>"
SHORT = ("--max-new-tokens", 12, "--dtype", "float32")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("model"))
    save_tokenizer(folder, TEMPLATE)
    return folder


@pytest.mark.parametrize(("flags", "text"), [((), "[Hello]>"), (("--no-chat",), "<s>Hello")])
def test_prints_what_transformers_generates(cli, model, flags, text):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokens = tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"]
    whole = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    wanted = tokenizer.decode(
        whole.generate(tokens, max_new_tokens=12)[0, tokens.shape[1] :], skip_special_tokens=True
    )
    code, out, err = cli("generate", model, "--prompt", "Hello", *SHORT, *flags)
    assert (code, err) == (0, "")
    assert out.split("\n")[:-1] == [printable(line.expandtabs(4)) for line in wanted.split("\n")]


def test_sampling_follows_its_seed(cli, model):
    first, again, other = (
        cli("generate", model, "--prompt", "Hi", *SHORT, "--temperature", 2, "--seed", seed)
        for seed in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize(("prompt", "cause"), [("", "empty"), ("word " * 20, "context holds 64")])
def test_a_prompt_that_cannot_be_used(cli, model, prompt, cause):
    code, _, err = cli("generate", model, "--prompt", prompt)
    assert code == 2 and cause in err


def test_a_checkpoint_without_a_tokenizer(cli):
    code, _, err = cli("generate", fixtures.fixture("compressed-tensors/moe-w4a16"), "--prompt", "Hi")
    assert code == 2 and "has no tokenizer" in err

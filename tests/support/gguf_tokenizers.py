"""Small tokenizers that are built as those of the families that GGUF is written for."""

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as cuts
from tokenizers.trainers import BpeTrainer
from transformers import PreTrainedTokenizerFast
from transformers.integrations.gguf import gguf_tokenizer_mapping
from transformers.tokenization_utils_base import generate_merges

from tests.support.tokenizers import TEMPLATE
from weighbridge.verifiers.tokenizers.probes import VARIED

SIZE = 500
BYTE_LEVEL = ("llama-bpe", "qwen2", "tekken", "gpt-4o", "smollm", "gpt-2")
SENTENCEPIECE = ("llama2", "mistral", "gemma", "phi3")
_TEXTS = VARIED[2:9]
_SPACE = "\u2581"


def _trained(core, **options):
    core.train_from_iterator(_TEXTS, BpeTrainer(show_progress=False, **options))
    return core


def _byte_level(rule):
    """Merges are learnt across every boundary, so that any other rule gives other ids."""
    core = Tokenizer(models.BPE(ignore_merges=rule in ("llama-bpe", "tekken")))
    core.pre_tokenizer, core.decoder = (
        cuts.ByteLevel(add_prefix_space=False, use_regex=False),
        decoders.ByteLevel(),
    )
    _trained(core, vocab_size=SIZE - 4, initial_alphabet=cuts.ByteLevel.alphabet(), max_token_length=4)
    patterns = getattr(gguf_tokenizer_mapping, "GGUF_PRE_TOKENIZER_SPLITS", None)
    if patterns is None:
        pytest.skip("this transformers has no table of splitting rules")
    if rule in patterns:
        steps = [cuts.Split(Regex(patterns[rule]), "isolated"), core.pre_tokenizer]
    else:
        digits = [cuts.Digits(individual_digits=True)] if rule == "smollm" else []
        steps = [*digits, cuts.ByteLevel(add_prefix_space=False)]
    core.pre_tokenizer = cuts.Sequence(steps)
    if rule == "qwen2":
        core.normalizer = normalizers.NFC()
    core.add_special_tokens(["<s>", "</s>", "<|endoftext|>"])
    core.add_tokens(["<think>"])
    return core


def _sentencepiece(kind):
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = cuts.Metaspace()
    learnt = _trained(learner, vocab_size=SIZE - 265).get_vocab()
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), _SPACE * 2, _SPACE * 3]
    vocabulary = {piece: n for n, piece in enumerate([*pieces, *sorted(learnt, key=learnt.get)])}
    merges = generate_merges(vocabulary)
    core = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    marks = normalizers.Replace(" ", _SPACE)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence(steps if kind == "gemma" else [*steps, decoders.Strip(" ", 1)])
    if kind == "mistral":
        core.pre_tokenizer = cuts.Metaspace(prepend_scheme="first", split=False)
    elif kind == "gemma":
        core.normalizer, core.pre_tokenizer = marks, cuts.Split(" ", "merged_with_previous")
        core.add_tokens([AddedToken(_SPACE * count, normalized=False) for count in (2, 3)])
    else:
        core.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), marks])
    core.add_special_tokens(["<unk>", "<s>", "<|endoftext|>"])
    core.add_special_tokens(
        [AddedToken(each, rstrip=kind == "phi3", normalized=False) for each in ("</s>", "<|end|>")]
    )
    return core


def save_tokenizer(folder, kind):
    core = _byte_level(kind) if kind in BYTE_LEVEL else _sentencepiece(kind)
    if kind in ("llama-bpe", "tekken", "llama2", "mistral", "gemma"):
        opening = [("<s>", core.token_to_id("<s>"))]
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=opening)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return tokenizer

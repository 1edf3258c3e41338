"""Small tokenizers of the usual kinds, with vocabularies made from one text and the same every time."""

import re
from collections import Counter
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import weighbridge

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<{{ message['role'] }}>\n{{ message['content'] }}{{ eos_token }}\n{% endfor %}"
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% if add_generation_prompt %}<assistant>\n{% endif %}"
)
_TEXT = (Path(weighbridge.__file__).parent / "verifiers/model/sample.txt").read_text(encoding="utf-8")
_WORDS = [word for word, _ in Counter(re.findall("[a-z]+", _TEXT)).most_common(150)]
_LETTERS = [chr(code) for code in range(33, 127)]


def _numbered(*parts):
    return {token: number for number, token in enumerate(dict.fromkeys(t for part in parts for t in part))}


def _merged(specials, alphabet, space):
    """Each word is built from its start, a letter at a time. Some pairs of letters compete with that."""
    merges = [("1", "2"), ("0", "0"), ("e", "r"), ("i", "n")]
    merges += [(space + word[:end], word[end]) for word in _WORDS for end in range(len(word))]
    merges = list(dict.fromkeys(merges))
    return _numbered(specials, alphabet, map("".join, merges)), merges


def _plain():
    """Like Llama 3's: transformers runs the file as it is."""
    core = Tokenizer(models.BPE(*_merged(["<s>", "</s>"], sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġ")))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


def _gpt2():
    vocab, merges = _merged(["<|endoftext|>"], sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġ")
    return transformers.GPT2Tokenizer(vocab=vocab, merges=merges)


def _llama():
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *_LETTERS]
    vocab, merges = _merged(["<unk>", "<s>", "</s>"], alphabet, "▁")
    return transformers.LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True)


def _bert():
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    return transformers.BertTokenizer(
        vocab=_numbered(specials, _LETTERS, (f"##{c}" for c in _LETTERS), _WORDS)
    )


def _t5():
    pieces = _numbered(["<pad>", "</s>", "<unk>", "▁"], _LETTERS, (f"▁{word}" for word in _WORDS))
    return transformers.T5Tokenizer(vocab=[(piece, -3.0) for piece in pieces], extra_ids=0)


KINDS = {"plain": _plain, "gpt2": _gpt2, "llama": _llama, "bert": _bert, "t5": _t5}


def save_small_tokenizer(folder, kind="plain", template=TEMPLATE):
    """The template goes in tokenizer_config.json, where a file of its own can override it."""
    tokenizer = KINDS[kind]()
    tokenizer.chat_template = None if kind in ("bert", "t5") else template
    tokenizer.save_pretrained(folder, save_jinja_files=False)
    return folder

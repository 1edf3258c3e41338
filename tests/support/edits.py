"""Single edits to the files beside the weights, judged by transformers and by the gate."""

import json
import shutil
from dataclasses import dataclass
from functools import reduce
from operator import getitem

import torch
import transformers

import weighbridge
from weighbridge.runtimes.transformers.worker import silenced

LOST = object()


@dataclass(frozen=True)
class Edit:
    """Sets what a path of keys names in a JSON file, or with an empty path replaces the whole file.

    A value that is a function is given the old one.
    """

    file: str
    path: tuple = ()
    value: object = LOST
    label: str = ""

    def __str__(self):
        change = self.label or ("lost" if self.value is LOST else json.dumps(self.value)[:40])
        return f"{self.file}:{'.'.join(map(str, self.path))}={change}"

    def apply(self, folder):
        file = folder / self.file
        old = file.read_bytes() if file.exists() else b""
        file.unlink(missing_ok=True)
        if not self.path:
            if self.value is not LOST:
                new = self.value(old) if callable(self.value) else self.value
                file.parent.mkdir(exist_ok=True)
                file.write_bytes(new.encode() if isinstance(new, str) else new)
            return
        document = json.loads(old or "{}")
        section, key = reduce(getitem, self.path[:-1], document), self.path[-1]
        if self.value is LOST:
            del section[key]
        else:
            section[key] = self.value(section[key]) if callable(self.value) else self.value
        file.write_text(json.dumps(document))


def edits_of_every_key(folder, file, root=(), other_texts=None):
    """Each key lost, and given another value of its type. `other_texts` has the values for strings."""
    section = reduce(getitem, root, json.loads((folder / file).read_text()))
    for key, value in section.items():
        path = (*root, key)
        yield Edit(file, path)
        if isinstance(value, dict):
            yield from edits_of_every_key(folder, file, path, other_texts)
        elif key in (other_texts or {}):
            yield from (Edit(file, path, other) for other in other_texts[key] if other != value)
        elif isinstance(value, bool):
            yield Edit(file, path, not value)
        elif isinstance(value, int):
            yield Edit(file, path, value + 5 if key.endswith("_id") else value // 2 or value + 1)
        elif isinstance(value, float):
            yield Edit(file, path, value + 0.25 if value < 0.5 else value / 2)
        elif isinstance(value, list) and value != value[::-1]:
            yield Edit(file, path, value[::-1])


def passes_the_gate(folder, reference):
    report = folder.with_name("report.json")
    try:
        weighbridge.verify(folder, reference, checks="audit,weights", report=report, workers=1)
    except weighbridge.WeighbridgeError:
        return False
    return weighbridge.gate(report, folder).passed


def sweep(release, reference, edits, observe):
    """For each edit of a sound release: whether it changes what `observe` sees, and whether it passes."""

    def seen(folder):
        with silenced():
            try:
                return observe(folder)
            except Exception as error:
                return error

    before = seen(release)
    assert not isinstance(before, Exception), before
    assert passes_the_gate(release, reference)
    results = {}
    for edit in edits:
        folder = shutil.copytree(release, release.with_name("edited"))
        edit.apply(folder)
        results[str(edit)] = seen(folder) != before, passes_the_gate(folder, reference)
        shutil.rmtree(folder)
    return results


def disagreements(results):
    """The edits that change something and pass, and those that change nothing and fail."""
    missed = [edit for edit, (changes, passes) in results.items() if changes and passes]
    return missed, [edit for edit, (changes, passes) in results.items() if not changes and not passes]


def resharded(reference):
    """The same model in other files, since the gate refuses a checkpoint as its own reference."""
    release = reference.with_name("release")
    assert weighbridge.convert(reference, release, "dense", max_shard_size="100kB", verify=False).passed
    return release


def observe_model(folder):
    """Logits, tensors that were not loaded, and the tokens at which generation stops."""
    config = transformers.AutoConfig.from_pretrained(folder)
    # A lost size falls back on that of a full model, which transformers would fill with random numbers.
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > 10 * sum(file.stat().st_size for file in folder.glob("*.safetensors")):
        raise ValueError("the config describes a far larger model than the files hold")
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    tokens = torch.cat([torch.arange(12).flip(0), torch.arange(20, 56)])[None]
    with torch.no_grad():
        logits = model(input_ids=tokens).logits
    stops = model.generation_config.eos_token_id
    unloaded = sorted({*loading["missing_keys"], *loading["unexpected_keys"]})
    return logits.numpy().tobytes(), unloaded, set(stops if isinstance(stops, list) else [stops])


# Written apart from the product's own texts and chats, so that each can show what the other lacks.
_TEXTS = [
    "The Weighbridge isn't far: 12,345 metres, I'd say (roughly).",
    "  two  spaces\tand a tab\n\nthen a paragraph ",
    "Müller's CAFÉ serves ｃｒêｐｅｓ, 寿司 and борщ 🍜 for 2025 €",
    "x=10000;y=[1,2]",
    "Pneumonoultramicroscopicsilicovolcanoconiosis" * 2,
]
_CHAT = [{"role": role, "content": f" {role} text "} for role in ("system", "user", "assistant", "user")]
_TOOL = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}


def _observe_auto_tokenizer(folder, words):
    """Ids, decoded text, special tokens, truncation and rendered chats. `words` reach the vocabulary."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    is_cut = tokenizer.is_fast and tokenizer.backend_tokenizer.truncation
    ids = tokenizer([*_TEXTS, *words])["input_ids"]
    pair = tokenizer(_TEXTS[0], _TEXTS[1])
    chats = [
        tokenizer.apply_chat_template(chat, tools=tools, add_generation_prompt=prompt, tokenize=False)
        for chat in (_CHAT, _CHAT[1:])
        for tools in (None, [_TOOL])
        for prompt in (False, True)
        if tokenizer.chat_template
    ]
    return (
        ids,
        [tokenizer.decode(each, True, clean_up_tokenization_spaces=False) for each in ids[:5] + ids[-40:]],
        (pair["input_ids"], sum(pair.get("token_type_ids", []))),
        {role: token for role, token in tokenizer.special_tokens_map.items() if role != "pad_token"},
        (
            tokenizer(_TEXTS[0], truncation=True, max_length=6)["input_ids"],
            tokenizer.model_max_length,
            is_cut,
        ),
        chats,
    )


def observe_tokenizer(folder, words):
    """AutoTokenizer may rebuild the pipeline that the file stores. The plain class runs it as it is."""
    plain = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    ids = plain([*_TEXTS, *words[-20:]])["input_ids"]
    return _observe_auto_tokenizer(folder, words), ids, plain.batch_decode(ids)


def words_of(folder):
    """Every token as text, and the added ones between spaces."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    words = [tokenizer.decode([number]) for number in range(len(tokenizer))]
    runs = [" ".join(words[start : start + 50]) for start in range(0, len(words), 50)]
    return runs + [f"so {token} it{token}is" for token in sorted(tokenizer.get_added_vocab())]


def config_edits(folder):
    texts = {key: ["relu"] for key in ("hidden_act", "hidden_activation", "activation_function")}
    texts |= {"model_type": ["mistral", "unheard_of"], "rope_type": ["linear"], "dtype": ["float32", "wide"]}
    yield from edits_of_every_key(folder, "config.json", other_texts=texts)
    added = {
        "made_with": "a tool",
        "is_causal": False,
        "use_cache": "yes",
        "pad_token_id": 10**6,
        "attn_implementation": "unheard_of",
        "num_labels": 3,
    }
    yield from (Edit("config.json", (key,), value) for key, value in added.items())
    yield Edit("config.json", (), lambda old: b"\xef\xbb\xbf" + old, "a byte order mark")
    yield Edit("config.json", (), _respelled, "respelled")
    yield from (Edit("generation_config.json", ("eos_token_id",), value) for value in (LOST, 9, [9, 2]))


def _respelled(old):
    return json.dumps(json.loads(old), indent="\t", sort_keys=True).replace("\n", "\r\n")


def tokenizer_edits(folder):
    fast, settings = "tokenizer.json", "tokenizer_config.json"
    document = json.loads((folder / fast).read_text())
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for key in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
        if document[key]:
            yield Edit(fast, (key,), None)
    yield Edit(fast, ("normalizer",), {"type": "Lowercase"})
    yield Edit(fast, ("pre_tokenizer",), {"type": "Whitespace"})
    truncation = {"direction": "Right", "max_length": 512, "strategy": "LongestFirst", "stride": 0}
    yield Edit(fast, ("truncation",), truncation)
    yield from (Edit(fast, ("added_tokens", 0, key), _negated, "negated") for key in ("lstrip", "special"))
    yield from _vocabulary_edits(document["model"])
    yield Edit(fast, (), _respelled, "respelled")
    yield Edit(fast, (), lambda old: old[: len(old) // 2], "cut short")
    yield Edit(settings, (), _respelled, "respelled")
    yield Edit(settings)
    stated = {
        "eos_token": tokenizer.convert_ids_to_tokens(100),
        "model_max_length": 64,
        "truncation_side": "left",
        "padding_side": "left",
        "clean_up_tokenization_spaces": not tokenizer.clean_up_tokenization_spaces,
        "add_prefix_space": True,
        "add_bos_token": False,
        "do_lower_case": False,
        "split_special_tokens": True,
        "tokenizer_class": "PreTrainedTokenizerFast",
        "made_with": "a tool",
    }
    yield from (Edit(settings, (key,), value) for key, value in stated.items())
    for name in ("vocab.json", "vocab.txt", "merges.txt", "special_tokens_map.json"):
        if (folder / name).exists():
            yield Edit(name)
            yield Edit(name, (), lambda old: old.replace(b"\n", b"\r\n"), "CRLF")
    if template := tokenizer.chat_template:
        yield from _template_edits(template)


def _negated(value):
    return not value


def _vocabulary_edits(model):
    vocabulary, merges = ("model", "vocab"), ("model", "merges")
    if isinstance(model["vocab"], dict):
        first, second = list(model["vocab"])[-20:-18]
        swap = {first: model["vocab"][second], second: model["vocab"][first]}
        yield Edit("tokenizer.json", vocabulary, lambda old: old | swap, "two ids swapped")
    else:

        def rescored(old):
            return [[token, score - 30 * (index == 200)] for index, (token, score) in enumerate(old)]

        yield Edit("tokenizer.json", vocabulary, rescored, "one score")
    if model.get("merges"):
        changes = {
            "99% lost": lambda old: old[: len(old) // 100],
            "one lost": lambda old: old[:50] + old[51:],
            "the first made last": lambda old: old[1:] + old[:1],
            "respelled": lambda old: [m.split(" ") if isinstance(m, str) else " ".join(m) for m in old],
        }
        yield from (Edit("tokenizer.json", merges, change, label) for label, change in changes.items())


def _template_edits(template):
    own = {
        "the same": template,
        "with a comment": "{# made with a tool #}" + template,
        "with a final newline": template + "\n",
        "with a final space": template + " ",
        "another": "{% for message in messages %}{{ message.content }}{% endfor %}",
        "no prompt to answer": template.replace("add_generation_prompt", "false"),
        "trimmed": template.replace("message['content']", "message['content'] | trim"),
        "broken": template + "{% endif %}",
    }
    yield from (Edit("chat_template.jinja", (), text, label) for label, text in own.items())
    yield Edit("additional_chat_templates/tool_use.jinja", (), own["another"], "another")
    yield Edit("tokenizer_config.json", ("chat_template",), own["another"], "another")
    yield Edit("tokenizer_config.json", ("chat_template",), None)


def quantization_edits(folder):
    texts = {
        "format": ["dense", "int-quantized", "pack-quantized", "float-quantized", "naive-quantized"],
        "quantization_status": ["frozen", "initialized"],
        "quant_method": ["gptq"],
        "version": ["0.9.0"],
        "observer": ["mse"],
        "type": ["int", "float"],
        "strategy": ["tensor", "channel", "group"],
        "actorder": ["weight", "group"],
        "targets": [["re:.*q_proj$"], ["re:.*_proj$"]],
        "ignore": [[], ["lm_head", "re:.*q_proj$"], ["re:.*lm_head$"]],
        "global_compression_ratio": [2.5],
        "input_activations": [{"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}],
    }
    yield Edit("config.json", ("quantization_config",))
    yield from edits_of_every_key(folder, "config.json", ("quantization_config",), texts)

"""The rules by which llama.cpp cuts text into words before it merges bytes. A GGUF file only names one."""

from dataclasses import dataclass

from weighbridge.ir.checkpoint import Json

_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
DIGIT = r"\p{N}"
GPT2 = _ENDINGS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_TRIPLE = DIGIT + "{1,3}"


def _by_words(digits: str, marks: str = "") -> str:
    letter = rf"[\p{{L}}{marks}]" if marks else r"\p{L}"
    return rf"(?i:{_ENDINGS})|{_LEAD}{letter}+|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True, slots=True)
class Splitting:
    # Each in turn cuts the pieces that the one before left.
    patterns: tuple[str, ...]
    # Whether a word that is a token is taken whole, without merging.
    takes_whole_words: bool = False


# What llama.cpp falls back on where a file names no rule.
FALLBACK = "default"
# A writer takes the first name of a rule.
_NAMES = {
    Splitting((_by_words(_TRIPLE),), True): "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2",
    Splitting((_by_words(_TRIPLE),)): "dbrx smaug-bpe chatglm-bpe",
    Splitting((_by_words(DIGIT),)): "qwen2 deepseek-r1-qwen kormo f2llmv2 megrez stablelm2 hunyuan",
    Splitting((_by_words(DIGIT, r"\p{M}"),)): "qwen35",
    Splitting((_by_case(DIGIT),), True): "tekken",
    Splitting((_by_case(_TRIPLE, f"(?i:{_ENDINGS})?"),)): "gpt-4o llama4 kanana2 minimax-m2",
    Splitting((DIGIT, GPT2)): "smollm starcoder refact command-r codeshell exaone minerva-7b",
    Splitting((GPT2,)): "gpt-2 phi-2 mpt olmo jais gigachat mellum trillion exaone4 granite-docling",
    Splitting((r"[\p{P}\$\+<=>\^~\|]+", GPT2, DIGIT + "+", "[0-9][0-9][0-9]")): FALLBACK,
}
RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
# llama.cpp knows these too. They can be written on request, but no tokenizer is rebuilt from them.
_UNDESCRIBED = (
    "a.x-4.0 afmoe bailingmoe bailingmoe2 bloom chameleon deepseek-coder deepseek-llm deepseek-v3 exaone-moe "
    "falcon gemma4 glm4 gpt3-finnish grok-2 hunyuan-dense jais-2 jina-de jina-es jina-v1-en jina-v2-code "
    "jina-v2-de jina-v2-es jina-v5-nano joyai-llm kimi-k2 llada-moe modern-bert pixtral poro-chat "
    "roberta-bpe sarvam-moe seed-coder solar-open superbpe tiny_aya viking youtu"
)
KNOWN_NAMES = frozenset((*RULES, *_UNDESCRIBED.split()))
# Unless the file says otherwise, these put the BOS token before a text.
ADDING_BOS = frozenset((*next(iter(_NAMES.values())).split(), "tekken"))
# These classes of transformers bring their own rule, whatever `tokenizer.json` holds.
_OF_CLASSES = {"GPT2Tokenizer": "gpt-2", "Qwen2Tokenizer": "qwen2"}


def name_of(splitting: Splitting | None) -> str | None:
    """The rule with these patterns: if there is a choice, the one that treats whole words alike."""
    alike = [name for name, rule in RULES.items() if splitting and rule.patterns == splitting.patterns]
    return min(alike, key=lambda name: RULES[name] != splitting, default=None)


def splitting_of_class(settings: Json) -> Splitting | None:
    return RULES.get(_OF_CLASSES.get(str(settings.get("tokenizer_class")).removesuffix("Fast"), ""))


def read_splitting(steps: list[Json], takes_whole_words: bool) -> Splitting | None:
    """From the steps of a byte-level pre-tokenizer. None if one does more than cut at a pattern."""
    patterns = []
    for step in steps:
        match step:
            case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated"}:
                patterns.append(pattern)
            # This keeps only the matches, which is the same where they cover every text.
            case {
                "type": "Split",
                "pattern": {"Regex": str(pattern)},
                "behavior": "Removed",
                "invert": True,
            } if pattern.endswith(_SPACES):
                patterns.append(pattern)
            case {"type": "Digits"}:
                patterns.append(DIGIT if step.get("individual_digits") else DIGIT + "+")
            case {"type": "ByteLevel", "add_prefix_space": False} if step is steps[-1]:
                patterns += [GPT2] if step.get("use_regex", True) else []
            case _:
                return None
    return Splitting(tuple(patterns), takes_whole_words)


def pre_tokenizer(splitting: Splitting) -> Json:
    cuts = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in splitting.patterns
    ]
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    return {"type": "Sequence", "pretokenizers": [*cuts, as_bytes]}

"""How vLLM renames tensors for a model class. It renames the entries of a config in the same way."""

import re
from collections.abc import Iterable, Sequence

# A kind (`renaming`, `regex`, `substring`, `prefix` or `suffix`), the old text and the new.
Step = Sequence[str]
Mapper = Sequence[Step]


def renamed(name: str, mappers: Iterable[Mapper]) -> str:
    for kind, old, new in (step for mapper in mappers for step in mapper):
        if kind in ("renaming", "regex"):
            name = re.sub(old, new, name, count=int(kind == "renaming"))
        elif kind == "substring" or (kind == "prefix" and name.startswith(old)):
            name = name.replace(old, new, 1)
        elif kind == "suffix" and name.endswith(old):
            name = name.removesuffix(old) + new
    return name


def touched_names(mapper: Mapper) -> re.Pattern[str]:
    """One search that passes over the names that no step would change."""
    olds = (old if kind in ("renaming", "regex") else re.escape(old) for kind, old, _ in mapper)
    return re.compile("|".join(f"(?:{old})" for old in olds))


def renamed_target(entry: str, mappers: Iterable[Mapper]) -> str:
    """An entry of compressed-tensors. A class keeps its name, and in a pattern only literal text changes."""
    if not entry.startswith("re:"):
        return renamed(entry, mappers) if "." in entry else entry
    pattern = entry[3:]
    for kind, old, new in (step for mapper in mappers for step in mapper):
        spelled = re.escape(old).replace(r"\.", r"\\?\.")
        where = {"substring": spelled, "prefix": rf"(?:^|(?<=^\^)){spelled}", "suffix": rf"{spelled}(?=\$?$)"}
        if kind == "prefix" and not old:
            body = pattern.removeprefix("^")
            added = re.escape(new) if "\\" in body else new
            if re.match(r"[^\W_]|\\", body) and not body.startswith(added):
                pattern = pattern.removesuffix(body) + added + body
        elif kind in where and old and (match := re.search(where[kind], pattern)):
            text = re.escape(new) if "\\" in match[0] else new
            pattern = pattern[: match.start()] + text + pattern[match.end() :]
    return f"re:{pattern}"

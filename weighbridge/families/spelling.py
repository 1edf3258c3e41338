"""One name for each tensor, however a file spells it."""

import re
from collections.abc import Container, Iterable, Sequence

from weighbridge.ir.name_order import template

# What the classes that wrap a decoder put before its names.
_WRAPPERS = ("model", "language_model", "llm", "text_model", "thinker")
# transformers applies these to every model. The first BERTs were published with such names.
_LEGACY = ((r"LayerNorm\.gamma$", "LayerNorm.weight"), (r"LayerNorm\.beta$", "LayerNorm.bias"))


class Spelling:
    """transformers' renames: each is a pattern, its replacement, and perhaps a module that limits it."""

    def __init__(
        self, roots: Sequence[str], renames: Iterable[Sequence[str]], keys: Container[str] = ()
    ) -> None:
        self._keys = keys
        self._root = roots[0]
        self._wrappers = re.compile(rf"^(?:(?:{'|'.join((*filter(None, roots), *_WRAPPERS))})\.)+")
        self._rules = [(re.compile(pattern), new, scope) for pattern, new, *scope in (*renames, *_LEGACY)]

    def renamed(self, tensor_name: str) -> str:
        name = tensor_name
        for pattern, new, scope in self._rules:
            inner = f"{scope[0]}." if scope and scope[0] else ""
            prefixes = (f"{self._root}.{inner}", inner) if scope else ("",)
            prefix = next(filter(name.startswith, prefixes), None)
            if prefix is not None:
                name = prefix + pattern.sub(new, name.removeprefix(prefix), count=1)
        # Like transformers, keep a name that is known if the renames would spoil it.
        is_spoilt = name != tensor_name and self._is_known(tensor_name) and not self._is_known(name)
        return tensor_name if is_spoilt else name

    def _is_known(self, name: str) -> bool:
        key = template(self.unwrapped(name))
        return key in self._keys or key.removesuffix(".weight").removesuffix(".bias") in self._keys

    def unwrapped(self, name: str) -> str:
        return self._wrappers.sub("", name)

    def key(self, tensor_name: str) -> str:
        """The name once transformers has renamed it, without the wrappers' prefixes and `.weight`."""
        return self.unwrapped(self.renamed(tensor_name)).removesuffix(".weight")

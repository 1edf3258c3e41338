"""A model has up to 100,000 modules and few kinds of them, so answers are worked out once for each kind."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def remembered(function: Function) -> Function:
    """A bounded cache that keeps the signature. Equal answers are then one object, which saves memory too."""
    return cast(Function, lru_cache(maxsize=4096, typed=True)(function))

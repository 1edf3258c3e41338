"""Tensors that have a shape and a dtype but no memory, so that a model of any size can be loaded and run.

torch's meta device is not enough: libraries see it and skip steps that fail on a real device, and a router
cannot choose experts without numbers. A hollow tensor says that it is on the CPU, and whatever small result
is computed from one is a real tensor of ones or zeros.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# In elements: the largest real result of hollow arguments, and the largest real tensor of any origin.
_SMALL, _LARGE = 1 << 11, 1 << 20
# An operation whose shape depends on values runs on real tensors, up to this size.
_MOST_FILLED = 1 << 26

_ATEN, _CPU, _META = torch.ops.aten, torch.device("cpu"), torch.device("meta")
# On the meta device these accept a mixture of dtypes that real kernels reject.
_PRODUCTS = (_ATEN.mm, _ATEN.bmm, _ATEN.addmm, _ATEN.baddbmm, _ATEN.convolution)


class NeedsValuesError(Exception):
    """An operation cannot be followed without the values of a tensor that is too large to make up."""


class _Form(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Hollow(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None
    ) -> "Hollow":
        return torch.Tensor._make_wrapper_subclass(cls, shape, strides=strides, dtype=dtype, device=_CPU)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        """Reached from threads that the loader starts, where no mode is active."""
        return _run(operation, arguments, keywords or {}, {})

    def tolist(self) -> Any:
        return _filled(self).tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Hollow({list(self.shape)}, {self.dtype})"


class NoLargeTensors(TorchDispatchMode):
    """While this is active, every large tensor that is made is hollow."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # Layers and experts repeat the same operations, and working out a shape is slow.
        self._known: dict[Hashable, Any] = {}

    def __torch_dispatch__(
        self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        return _run(operation, arguments, keywords or {}, self._known)


def _run(operation: Any, arguments: Any, keywords: dict[str, Any], known: dict[Hashable, Any]) -> Any:
    tensors: list[torch.Tensor] = []
    key = operation, _described(arguments, tensors), _described(tuple(keywords.items()), tensors)
    has_hollow = any(isinstance(tensor, Hollow) for tensor in tensors)
    changes_in_place = operation._schema.is_mutable
    device = keywords.get("device")
    on_meta = any(tensor.is_meta for tensor in tensors) if device is None else device == _META
    if not has_hollow and (on_meta or operation.is_view or changes_in_place):
        return operation(*arguments, **keywords)
    if has_hollow and operation.overloadpacket is _ATEN.equal:
        return arguments[0].shape == arguments[1].shape
    if on_meta:
        return _on_meta(operation, arguments, keywords)
    if key not in known:
        known[key] = _result_forms(operation, arguments, keywords, tensors)
    forms = known[key]
    if forms is None or not (has_hollow or _is_large(forms)):
        return operation(*_mapped(_filled, arguments), **_mapped(_filled, keywords))
    if changes_in_place:
        return keywords.get("out", arguments[0])
    # A parameter must be of the same class as its detached self.
    return _made(forms, -1 if operation.overloadpacket is _ATEN.detach else _SMALL)


def _result_forms(
    operation: Any, arguments: Any, keywords: dict[str, Any], tensors: list[torch.Tensor]
) -> Any:
    """None if only the real operation can tell: its result depends on values, or it is going to raise."""
    try:
        if operation.overloadpacket in _PRODUCTS and len({tensor.dtype for tensor in tensors}) > 1:
            dtypes = " and ".join(dict.fromkeys(str(tensor.dtype) for tensor in tensors))
            raise RuntimeError(f"a product needs one dtype, and has {dtypes}")
        return _mapped(_form, _on_meta(operation, arguments, keywords))
    except Exception as error:
        if sum(tensor.numel() for tensor in tensors if isinstance(tensor, Hollow)) <= _MOST_FILLED:
            return None
        if isinstance(error, NotImplementedError):
            raise NeedsValuesError(str(operation)) from error
        raise


def _on_meta(operation: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    def moved(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)

    placed = keywords | {"device": _META} if "device" in keywords else keywords
    return operation(*_mapped(moved, arguments), **_mapped(moved, placed))


def _described(value: Any, tensors: list[torch.Tensor]) -> Any:
    """All that a result's form can depend on. The tensors that it meets are added to `tensors`."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple([_described(item, tensors) for item in value])
    return type(value), value


def _mapped(function: Any, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {name: _mapped(function, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)([_mapped(function, item) for item in value])
    return value


def _form(tensor: torch.Tensor) -> _Form:
    return _Form(tensor.shape, tensor.stride(), tensor.dtype)


def _is_large(forms: Any) -> bool:
    if isinstance(forms, _Form):
        return torch.Size(forms.shape).numel() > _LARGE
    return isinstance(forms, list | tuple) and any(map(_is_large, forms))


def _made(forms: Any, largest_real: int) -> Any:
    if isinstance(forms, _Form):
        if torch.Size(forms.shape).numel() > largest_real:
            return Hollow(forms.shape, forms.dtype, forms.strides)
        return _stand_in(forms.shape, forms.dtype)
    if isinstance(forms, list | tuple):
        return type(forms)([_made(form, largest_real) for form in forms])
    return forms


def _filled(tensor: torch.Tensor) -> torch.Tensor:
    return _stand_in(tensor.shape, tensor.dtype) if isinstance(tensor, Hollow) else tensor


def _stand_in(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """One is a safe divisor, and zero a safe index."""
    return torch.full(tuple(shape), int(dtype.is_floating_point), dtype=dtype, device=_CPU)

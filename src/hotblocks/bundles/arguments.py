"""A call's arguments and results by name, so that a bundle does not depend on how they are passed."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from hotblocks.dtypes import dtype_name, dtype_named
from hotblocks.errors import CannotCompileError

Arguments = dict[str, Any]  # by parameter, without `self`


def parameters(module: nn.Module) -> inspect.Signature:
    return _without_self(type(module).forward)


@functools.cache
def _without_self(method: Callable[..., Any]) -> inspect.Signature:
    signature = inspect.signature(method)
    return signature.replace(parameters=list(signature.parameters.values())[1:])


def by_name(module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arguments:
    return dict(parameters(module).bind(*args, **kwargs).arguments)


def call(module: nn.Module, arguments: Arguments) -> Any:
    """Calls a module's own code, with no hooks round it."""
    bound = inspect.BoundArguments(parameters(module), arguments)
    return type(module).forward(module, *bound.args, **bound.kwargs)


def leaves(value: Any, name: str = "") -> dict[str, Any]:
    """All that lists and dicts hold, under names such as `added_cond_kwargs.time_ids`."""
    if not isinstance(value, dict | list | tuple):
        return {name: value}
    return {key: leaf for step, item in _members(value, name) for key, leaf in leaves(item, step).items()}


def tensors(value: Any) -> dict[str, Tensor]:
    return {name: leaf for name, leaf in leaves(value).items() if isinstance(leaf, Tensor)}


def mapped(change: Callable[[str, Any], Any], value: Any, name: str = "") -> Any:
    """A copy in which each leaf is `change(its name, it)`."""
    if not isinstance(value, dict | list | tuple):
        return change(name, value)
    items = [mapped(change, item, step) for step, item in _members(value, name)]
    if isinstance(value, dict):
        return dict(zip(value, items, strict=True))
    return type(value)(*items) if hasattr(value, "_fields") else items if isinstance(value, list) else tuple(items)


def own_copy(_: str, leaf: Any) -> Any:
    """A copy of a tensor, for `mapped`, since some models write into their arguments."""
    return leaf.clone() if isinstance(leaf, Tensor) else leaf


def with_masks(arguments: Arguments, masks: Mapping[str, str]) -> Arguments:
    """Puts back a mask of all ones, which some pipelines drop. `masks` has the dtype of each that a graph needs."""
    for name, dtype in masks.items():
        if arguments.get(name) is None and isinstance(masked := arguments.get(name.removesuffix("_mask")), Tensor):
            arguments = {**arguments, name: masked.new_ones(masked.shape[:2], dtype=dtype_named(dtype))}
    return arguments


def masks_among(arguments: Arguments) -> dict[str, str]:
    found = tensors(arguments)
    pairs = ((name, found[name], found.get(name.removesuffix("_mask"))) for name in found if name.endswith("_mask"))
    return {name: dtype_name(mask.dtype) for name, mask, of in pairs if of is not None and mask.shape == of.shape[:2]}


def outline(result: Any) -> Any:
    """A result as JSON, without its tensors. Those follow in the order of `tensors(result)`."""
    if isinstance(result, Tensor):
        return {"tensor": None}
    if isinstance(result, dict) and all(isinstance(key, str) for key in result):
        kind = type(result).__name__ if dataclasses.is_dataclass(result) else None
        return {"fields": [[key, outline(item)] for key, item in result.items()], "class": kind}
    if type(result) in (list, tuple):
        return {type(result).__name__: list(map(outline, result))}
    if isinstance(result, bool | int | float | str | None):
        return {"value": result}
    raise CannotCompileError(f"it returns a {type(result).__name__}, which a bundle cannot")


def filled(shape: dict[str, Any], values: Iterator[Tensor], owner: type) -> Any:
    """The reverse of `outline`. A class of outputs is looked for only beside the code of `owner`, which returns it."""
    if "tensor" in shape:
        return next(values)
    if "value" in shape:
        return shape["value"]
    if "fields" not in shape:
        items = [filled(item, values, owner) for item in shape["list" if "list" in shape else "tuple"]]
        return items if "list" in shape else tuple(items)
    fields = {key: filled(item, values, owner) for key, item in shape["fields"]}
    if shape["class"] is None:
        return fields
    for base in owner.__mro__:
        kind = vars(sys.modules[base.__module__]).get(shape["class"])
        if isinstance(kind, type) and issubclass(kind, dict) and dataclasses.is_dataclass(kind):
            return kind(**fields)
    raise CannotCompileError(f"it returns a {shape['class']}, which the module of {owner.__name__} does not name")


def _members(container: Any, name: str) -> list[tuple[str, Any]]:
    items = container.items() if isinstance(container, dict) else enumerate(container)
    return [(f"{name}.{key}" if name else str(key), item) for key, item in items]

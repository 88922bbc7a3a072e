"""Makes diffusers' attention processors call the Ulysses operator.

A processor passes its `_parallel_config` to `dispatch_attention_fn` for just the attention that has to span the ranks.
That function has no place for another exchange, and its own for uneven lengths does not export. So a processor gets a
subclass whose `__call__` is the same code with that one name bound to ours. diffusers' classes stay as they are, and
since the class is part of a graph's key, a split block never shares a graph with a whole one.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor, nn

from hotblocks import _torch
from hotblocks.errors import HotblocksError
from hotblocks.parallel import ulysses  # noqa: F401 (it registers the operator)

_DISPATCH = "dispatch_attention_fn"
_SPANS_RANKS = "ulysses"


def check(model: nn.Module) -> None:
    for path, processor in _processors(model):
        if not _is_split(processor) and not _can_span_ranks(type(processor)):
            raise HotblocksError(
                f"{type(processor).__name__}, in {type(model).__name__}.{path}, has attention that cannot span several "
                'ranks. Use the model\'s own processor, or parallel="data".'
            )


def install(model: nn.Module) -> None:
    for _, processor in _processors(model):
        if not _is_split(processor):
            processor.__class__ = _split_class(processor.__class__)


def uninstall(model: nn.Module) -> None:
    for _, processor in _processors(model):
        if _is_split(processor):
            processor.__class__ = type(processor).__base__


def _processors(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for path, module in model.named_modules():
        if hasattr(type(module), "set_processor") and module.processor is not None:
            yield path, module.processor


def _is_split(processor: Any) -> bool:
    return type(processor).__module__ == __name__


def _can_span_ranks(kind: type) -> bool:
    """Whether a processor's own `__call__` dispatches its attention. In a helper, it would see one rank's tokens."""
    call = kind.__call__
    if not inspect.isfunction(call) or not {_DISPATCH, "_parallel_config"} <= set(call.__code__.co_names):
        return False
    helpers = [call.__globals__.get(name) for name in call.__code__.co_names if name != _DISPATCH]
    names = {name for helper in helpers if inspect.isfunction(helper) for name in helper.__code__.co_names}
    return _DISPATCH not in names and "scaled_dot_product_attention" not in {*names, *call.__code__.co_names}


@functools.cache
def _split_class(kind: type) -> type:
    own: Any = kind.__call__
    names = {**own.__globals__, _DISPATCH: _dispatch}
    call = types.FunctionType(own.__code__, names, own.__name__, own.__defaults__, own.__closure__)
    call.__kwdefaults__ = own.__kwdefaults__
    # As a property, since a processor that sets its own to None would hide a plain value, and attend within one rank.
    config = property(lambda _: _SPANS_RANKS)
    members = {"__module__": __name__, "__made_by__": (_split_class, (kind,)), "__call__": call}
    return type(kind.__name__, (kind,), {**members, "_parallel_config": config})


def _dispatch(*args: Any, parallel_config: Any = None, **kwargs: Any) -> Tensor:
    return dispatch_attention_fn(*args, **kwargs) if parallel_config is None else _across_ranks(*args, **kwargs)


def _across_ranks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    scale: float | None = None,
    backend: Any = None,
    **others: Any,
) -> Tensor:
    if unsupported := [name for name, given in others.items() if given]:
        raise HotblocksError(f'Attention with {unsupported[0]} cannot span several ranks. Use parallel="data".')
    mask = None if attn_mask is None else _laid_out_as_keys(attn_mask, key)
    if torch.is_autocast_enabled(query.device.type):  # It does not reach into an operator, in a graph.
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if mask is not None and mask.is_floating_point():
        mask = mask.to(query.dtype)
    name = getattr(backend, "value", backend) or ""
    return _exchange(query, key, value, mask, scale, name)


@torch.compiler.allow_in_graph  # Dynamo's graph is both run and traced, so it has to ask each time.
def _exchange(*operands: Any) -> Tensor:
    return torch.ops.hotblocks.ulysses_attention(*operands, _torch.is_being_traced())


def _laid_out_as_keys(mask: Tensor, key: Tensor) -> Tensor:
    batch, tokens, heads, _ = key.shape
    if mask.ndim == 2:
        mask = mask[:, None, None]
    if mask.ndim != 4 or mask.shape[2] != 1 or mask.shape[3] != tokens:
        raise HotblocksError(
            'The context-parallel plan does not split this attention mask. Leave it out, or use parallel="data".'
        )
    return mask.expand(batch, heads, 1, tokens).permute(0, 3, 1, 2)

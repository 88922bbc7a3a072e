"""Stands in for the `forward` of a module whose weights stream, outside its runner."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from hotblocks import _torch
from hotblocks._torch import pytree
from hotblocks.compiler.provenance import is_library, package_of
from hotblocks.errors import HotblocksError
from hotblocks.runtime.forwards import StandIn, own_forward, stand_in_of
from hotblocks.runtime.runner import Runner
from hotblocks.weights.units import Unit

if TYPE_CHECKING:
    from hotblocks.runtime.pager import Pager


class Gate(StandIn):
    """An entrance is where a model is called from outside. It may have weights to fetch as well."""

    def __init__(self, module: nn.Module, name: str, model: nn.Module, pager: Pager, *, is_entrance: bool) -> None:
        self.module, self.name, self.pager, self.is_entrance = module, name, pager, is_entrance
        self.model = weakref.ref(model)  # The pager holds the blocks, and they must not keep a deleted model alive.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "model": self.model()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, model=weakref.ref(state["module"] if state["model"] is None else state["model"]))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._call)(args, kwargs)
        return self._call(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        pager = self.pager
        with pager.lock:
            if pager.running is self.module:  # Other code wrapped this gate, and a later plan put one round that.
                return (self.inner or own_forward(self.module))(*args, **kwargs)
            if pager.running is not None:  # One unit is calling another, whose weights then read themselves.
                return self._uncompiled("it was called from inside another streamed block", args, kwargs)
            if pager.replan_if_changed(self):
                return (stand_in_of(self.module) or self.inner or own_forward(self.module))(*args, **kwargs)
            if not self.is_entrance:
                return self._with_weights(args, kwargs)
            with pager.model_call(self.name):
                return self._with_weights(args, kwargs)

    def _with_weights(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def work(offset: int) -> Any:
            if isinstance(self.inner, Runner):
                self.inner.place = offset
            return (self.inner or own_forward(self.module))(*args, **kwargs)

        units = self.pager.units_of(self.module)
        if not units or _torch.is_being_traced():  # A runner stands aside for a tracer by itself, and says so.
            return work(0)
        if torch.is_grad_enabled() and _needs_gradients(units, args, kwargs):
            if self.module.training:
                raise HotblocksError(
                    f"{self.name} cannot be trained while its weights stream, since the backward pass needs them after "
                    "their memory has been reused. Leave `memory` out, or call .eval() and use torch.no_grad()."
                )
            return self._uncompiled(
                "its weights stream, slowly, while gradients are on. Use torch.no_grad()", args, kwargs
            )
        is_watched = False

        def watched_work(offset: int) -> Any:
            nonlocal is_watched
            result = work(offset)
            if is_watched := self._may_have_written_unseen():
                self.pager.keep_uncounted_writes(self.module)
            return result

        result = self.pager.run(self.module, watched_work)
        are_free = [unit.release_kept_views() for unit in units] if is_watched and self._may_have_kept_weights() else []
        if not all(are_free):
            self.pager.release()  # The view keeps that memory, and no other weight must turn up in it.
            raise HotblocksError(
                f"A {type(self.module).__name__} of {self.name}, or a hook in it, keeps a view of a streamed weight, "
                "whose memory is used again after the call. Keep the Parameter itself, or a clone."
            )
        return result

    def _may_have_kept_weights(self) -> bool:
        """A runner that has tried to compile may hold some itself. With a hook inside, it does not try."""
        inside = list(self.module.modules())[1:]
        return not isinstance(self.inner, Runner) or any(any(_torch.hook_tables(layer)) for layer in inside)

    def _may_have_written_unseen(self) -> bool:
        """Graphs and the libraries' own layers do not write through `.data`. Other code that runs eager might."""
        if isinstance(runner := self.inner, Runner) and not runner.session.has_run_eager(runner.name):
            return False
        return any(_torch.global_hook_tables()) or any(map(self._brings_other_code, self.module.modules()))

    def _brings_other_code(self, layer: nn.Module) -> bool:
        if layer is not self.module and ("forward" in vars(layer) or any(_torch.hook_tables(layer))):
            return True
        owners = layer, vars(layer).get("processor", layer)
        return not all(is_library(package_of(type(owner))) for owner in owners)

    def _uncompiled(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(runner := self.inner, Runner):
            runner.session.fall_back(runner.name, type(self.module).__name__, reason)
            return own_forward(self.module)(*args, **kwargs)
        self.pager.notify(self.name, f"A layer of {self.name} runs without read-ahead: {reason}.")
        return (self.inner or own_forward(self.module))(*args, **kwargs)


def _needs_gradients(units: Sequence[Unit], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    inputs = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    return any(tensor.requires_grad for tensor in (*inputs, *(weight for unit in units for weight in unit.weights)))

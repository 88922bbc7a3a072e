"""Splits a model's sequence across the ranks, and gathers it again, where the model's own plan says to."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from diffusers.hooks import HookRegistry, ModelHook
from diffusers.hooks.context_parallel import ContextParallelSplitHook
from torch import nn

from hotblocks.errors import HotblocksError
from hotblocks.model.blocks import find_blocks
from hotblocks.model.chain import needs_gradients, own_forward
from hotblocks.parallel import processors, ulysses
from hotblocks.parallel.agreement import agreed
from hotblocks.parallel.ranks import explaining_lost_contact, join

_OURS = "hotblocks_context:"
_INSTEAD = 'Use parallel="data" (--parallel data), which gives each rank prompts of its own.'


def plan_of(kind: Any) -> dict[str, Any]:
    return getattr(kind, "_cp_plan", None) or {}


def check_classes(classes: Mapping[str, type]) -> None:
    """Refuses a denoiser or ControlNet that has no plan. Components that prepare or decode run whole on each rank."""
    names = [name for name in classes if "controlnet" in name.lower() and not plan_of(classes[name])]
    if not any(map(plan_of, classes.values())):
        names = [name for name in classes if re.search("transformer|unet", name)] or list(classes)
    if names:
        raise HotblocksError(f"diffusers has no context-parallel plan for {classes[names[0]].__name__}. {_INSTEAD}")


def check(components: Mapping[str, nn.Module], *, compiles: bool) -> None:
    check_classes({name: type(model) for name, model in components.items()})
    for model in filter(plan_of, components.values()):
        name = type(model).__name__
        if getattr(model, "_parallel_config", None) is not None:
            raise HotblocksError(f"{name} is parallel already. Delete the line that has enable_parallelism(...).")
        _check_has_no_cache(model)
        processors.check(model)
        _check_splits_all_positions(model)
        inside = {layer for block in _blocks(model) for layer in block.modules() if layer is not block}
        if compiles and any(module in inside for module, _, _ in _cuts(model)):
            raise HotblocksError(
                f"{name}'s context-parallel plan cuts inside its blocks, which then cannot be compiled. "
                'Use compile=False (--no-compile), or parallel="data".'
            )


def install(model: nn.Module) -> None:
    if "" in plan_of(model):
        _add(model, _hook_for(plan_of(model)[""]), "")
    entrance = _Entrance()
    _add(model, entrance, "entrance")
    entrance.fit(model)


def uninstall(model: nn.Module) -> None:
    processors.uninstall(model)
    for module in model.modules():
        _remove_ours(module)


class _Entrance(ModelHook):
    """The hook that runs first at each call of the model, and has the ranks agree on its arguments."""

    def fit(self, model: nn.Module) -> None:
        """Puts the hooks in again: a new processor would attend within one rank, and a LoRA wraps layers."""
        processors.check(model)
        processors.install(model)
        for module in model.modules():
            if module is not model:
                _remove_ours(module)
        for module, pattern, entry in _cuts(model):
            _add(module, _hook_for(entry), pattern)
        for block in _blocks(model):
            _add(block, _Block(), "block")
        self._fitted = _outline(model)

    def pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if needs_gradients(module, args, kwargs):
            raise HotblocksError('parallel="context" is for inference. Call the model under torch.no_grad().')
        _check_has_no_cache(module)
        if _outline(module) != self._fitted:
            self.fit(module)
        ulysses.end_block()  # one that an exception left open
        with explaining_lost_contact():
            return agreed(join(), (args, kwargs))


class _Block(ModelHook):
    """The hook that tells the Ulysses operator when a block's call begins and ends."""

    def pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        ulysses.begin_block()
        return args, kwargs

    def post_forward(self, module: nn.Module, output: Any) -> Any:
        if error := ulysses.end_block():
            raise error
        return output


class _Split(ContextParallelSplitHook):
    """diffusers' hook that splits tokens, with a clear error for a sequence that is too short."""

    def pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with _explaining_short_sequence():
            return super().pre_forward(module, *args, **kwargs)

    def post_forward(self, module: nn.Module, output: Any) -> Any:
        if not any(isinstance(key, int) for key in self.metadata):  # diffusers refuses a dataclass even then
            return output
        with _explaining_short_sequence():
            return super().post_forward(module, output)


class _Gather(ModelHook):
    """Gathers a layer's outputs, in place of diffusers' hook, whose collective gloo refuses for uneven parts."""

    def __init__(self, entries: Sequence[Any]) -> None:
        super().__init__()
        self._entries = entries  # one for each output; None for one that is whole

    def post_forward(self, module: nn.Module, output: Any) -> Any:
        is_single = isinstance(output, torch.Tensor)
        parts = zip([output] if is_single else output, self._entries, strict=True)
        whole = tuple(part if entry is None else ulysses.gather(part, entry.gather_dim) for part, entry in parts)
        return whole[0] if is_single else whole


class _Mesh:
    """All that diffusers' hook asks of a device mesh. It holds nothing, so a model can still be copied."""

    def size(self) -> int:
        return join().size

    def get_group(self) -> Any:
        return join().group


def _hook_for(entry: Any) -> ModelHook:
    if isinstance(entry, dict):
        return _Split(entry, SimpleNamespace(ulysses_anything=True, ring_anything=False, _flattened_mesh=_Mesh()))
    return _Gather(entry if isinstance(entry, list | tuple) else [entry])


def _cuts(model: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    """Each layer that the plan names, with its entry."""
    paths = list(model.named_modules())
    for pattern, entry in plan_of(model).items():
        matches = re.compile(re.escape(pattern).replace(r"\*", r"\d+")).fullmatch
        yield from ((module, pattern, entry) for path, module in paths if path and matches(path))


def _blocks(model: nn.Module) -> list[nn.Module]:
    return [block.module for block in find_blocks(model) if block.path]


def _outline(model: nn.Module) -> list[Any]:
    layers = list(model.modules())
    return [(type(layer), type(vars(layer).get("processor")), "_diffusers_hook" in vars(layer)) for layer in layers]


def _check_splits_all_positions(model: nn.Module) -> None:
    """Refuses a plan that splits only one of several rotary embeddings, as LTX-2's does."""
    split = {layer for layer, _, entry in _cuts(model) if isinstance(entry, dict) and 0 in entry}
    for name, layer in model.named_children():
        if layer not in split and type(layer) in map(type, split):
            raise HotblocksError(f"{type(model).__name__}'s context-parallel plan leaves out its {name}. {_INSTEAD}")


def _check_has_no_cache(model: nn.Module) -> None:
    if getattr(model, "is_cache_enabled", False):
        raise HotblocksError(
            f"{type(model).__name__} has a cache, by which each rank would skip other blocks. Call disable_cache()."
        )


def _add(module: nn.Module, hook: ModelHook, name: str) -> None:
    HookRegistry.check_if_exists_or_initialize(module).register_hook(hook, _OURS + name)


def _remove_ours(module: nn.Module) -> None:
    registry: Any = vars(module).get("_diffusers_hook")
    ours = [name for name in getattr(registry, "hooks", ()) if name.startswith(_OURS)]
    for name in reversed(ours):
        registry.remove_hook(name, recurse=False)
    if ours and not registry.hooks:
        del vars(module)["_diffusers_hook"]
        if module.forward == own_forward(module):
            del vars(module)["forward"]


@contextlib.contextmanager
def _explaining_short_sequence() -> Iterator[None]:
    try:
        yield
    except AssertionError as error:
        if "Cannot shard" not in str(error):
            raise
        raise HotblocksError(
            f"The picture or a prompt has fewer tokens than there are ranks ({join().size}). Use fewer ranks, or a "
            "longer prompt and negative prompt."
        ) from error

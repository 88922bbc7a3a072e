"""What peft has put into one block."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

from torch import nn

from hotblocks import _torch
from hotblocks.compiler.snapshot.watch import Watch


@dataclass(frozen=True)
class Term:
    """One adapter's part in one layer: `up(down(x))`, times `scaling[name]`."""

    down: nn.Module
    up: nn.Module
    scaling: dict[str, float]
    name: str
    rank: int


class BlockAdapters:
    """The plain LoRAs on a block's linear layers and convolutions. Other kinds are traced as peft wrote them."""

    def __init__(self, block: nn.Module) -> None:
        self.layers: dict[str, Any] = {}  # by path: those that could take an adapter, less peft's wrapper
        self.wrapped: list[str] = []
        self.terms: dict[str, list[Term]] = {}  # by path: the adapters that apply now
        self.structure = Watch()  # notices a wrapper come or go
        self.state = Watch()  # notices all else but a new scale or new values
        self._read(block, "")

    def changed(self) -> bool:
        return self.structure.changed() or self.state.changed()

    def _read(self, parent: nn.Module, prefix: str) -> None:
        self.structure.add_members(_torch.child_table(parent).values())
        for name, child in _torch.child_table(parent).items():
            if _is_adaptable(child):
                self.layers[prefix + name] = child
            elif _is_lora_wrapper(child):
                self._read_wrapper(prefix + name, child)
            elif child is not None and not hasattr(type(child), "load_lora_adapter"):
                # A whole model inside the block sets its layers' scales as it runs, so it needs peft's own.
                self._read(child, f"{prefix}{name}.")

    def _read_wrapper(self, path: str, wrapper: Any) -> None:
        own_layers = [layer for layer in wrapper.modules() if layer is not wrapper.base_layer]
        for layer in own_layers:
            self.state.add_members(vars(layer).values())
            self.state.add_members(_torch.child_table(layer).values())
            for hooks in _torch.hook_tables(layer):
                self.state.add_members(hooks.keys())
        self.state.add_members(wrapper.merged_adapters)
        self.state.add_measure(_geometry, wrapper.base_layer)
        self.state.add_reading(lambda: wrapper.active_adapters)
        names = [name for name in wrapper.active_adapters if name in wrapper.lora_A]
        if wrapper.merged or wrapper.disable_adapters:
            names = []
        is_plain = all(_is_plain(wrapper, name) for name in names) and not any(map(_is_hooked, own_layers))
        # Once disabled, a merged adapter is taken out by the wrapper's next call.
        if is_plain and _is_adaptable(wrapper.base_layer) and not (wrapper.merged and wrapper.disable_adapters):
            self.layers[path] = wrapper.base_layer
            self.wrapped.append(path)
            if names:
                self.terms[path] = [self._term(wrapper, name) for name in names]

    def _term(self, wrapper: Any, name: str) -> Term:
        down, up = wrapper.lora_A[name], wrapper.lora_B[name]
        self.state.add_measure(_form, down)  # Hot-swapping changes it in place.
        return Term(down, up, wrapper.scaling, name, len(down.weight))


def _form(layer: Any) -> tuple[Any, ...]:
    weight = layer.weight
    return weight.shape, weight.dtype, weight.device


def _geometry(layer: Any) -> tuple[Any, ...]:
    return tuple(vars(layer).get(name) for name in ("kernel_size", "stride", "padding", "dilation", "padding_mode"))


def _is_adaptable(layer: Any) -> bool:
    return isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and layer.groups == 1)


def _is_lora_wrapper(layer: Any) -> bool:
    peft = sys.modules.get("peft.tuners.lora.layer")
    kind = vars(type(layer)).get("computes_as", type(layer))  # as those on quantised layers do
    return peft is not None and kind in (peft.Linear, peft.Conv2d)


def _is_plain(wrapper: Any, name: str) -> bool:
    down, up, dropout = wrapper.lora_A[name], wrapper.lora_B[name], wrapper.lora_dropout[name]
    drops_nothing = isinstance(dropout, nn.Identity) or not dropout.training
    has_no_extras = name not in wrapper.lora_variant and down.bias is None and up.bias is None
    is_alike = _geometry(down) == _geometry(wrapper.base_layer)
    return drops_nothing and has_no_extras and is_alike and {type(down), type(up)} <= {nn.Linear, nn.Conv2d}


def _is_hooked(layer: nn.Module) -> bool:
    return any(_torch.hook_tables(layer)) or "forward" in vars(layer)

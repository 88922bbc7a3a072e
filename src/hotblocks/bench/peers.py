"""The ways of running a model that are compared, each at its best setting."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import hotblocks
from hotblocks import survey
from hotblocks.bench.case import Case
from hotblocks.errors import HotblocksError

BASELINE, OURS = "eager", "hotblocks"


@dataclass(frozen=True)
class Peer:
    apply: Callable[[Any, Case], Callable[..., Any]]
    default_on: tuple[str, ...] = ("cpu", "gpu")
    frozen_on: tuple[str, ...] = ()  # Inductor's freezing, which keeps a second, packed copy of the weights
    has_caches: bool = True  # so that its cold and warm starts differ
    why_not: Callable[[torch.nn.Module], str | None] = lambda model: None
    counters: Callable[[torch.nn.Module], dict[str, int]] = lambda model: {}

    def freezes(self, device: str) -> bool:
        return _kind(device) in self.frozen_on

    def environment(self, device: str) -> dict[str, str]:
        # Freezing must be on while Dynamo traces, which is before torch.compile's `options` take effect.
        return {"TORCHINDUCTOR_FREEZING": str(int(self.freezes(device)))}


def _kind(device: str) -> str:
    return "cpu" if device == "cpu" else "gpu"


def _best_layout(model: Any) -> Any:
    """Channels-last for a convolutional model, as diffusers' guide to torch.compile advises."""
    if survey.is_convolutional(model) and not any(parameter.ndim == 5 for parameter in model.parameters()):
        model.to(memory_format=torch.channels_last)
    return model


def _compile(model: Any, case: Case, mode: str | None = None) -> Callable[..., Any]:
    return torch.compile(_best_layout(model), mode=mode)


def _compile_repeated_blocks(model: Any, case: Case) -> Callable[..., Any]:
    _best_layout(model).compile_repeated_blocks()
    return model


def _declares_no_blocks(model: torch.nn.Module) -> str | None:
    return None if getattr(model, "_repeated_blocks", None) else f"{type(model).__name__} declares no repeated blocks"


def _optimize(model: Any, case: Case, **options: Any) -> Callable[..., Any]:
    # Strict, so that this row can never be an eager run under another name.
    return hotblocks.optimize(model, **{"strict": True, **case.options, **options})


def _optimize_with_lora(model: Any, case: Case) -> Callable[..., Any]:
    """On every linear layer of every block. Its second factor is zero, so the output can be compared with eager's."""
    import peft

    inside = {layer for region in survey.find_regions(model) for layer in region.module.modules()}
    paths = [path for path, layer in model.named_modules() if layer in inside and isinstance(layer, torch.nn.Linear)]
    peft.inject_adapter_in_model(peft.LoraConfig(r=16, target_modules="|".join(map(re.escape, paths))), model)
    return _optimize(model.eval(), case)


def _graph_counts(model: torch.nn.Module) -> dict[str, int]:
    report = hotblocks.report(model)
    return {"compiles": report.compiles, "cache_hits": report.cache_hits}


PEERS = {
    BASELINE: Peer(lambda model, case: model, has_caches=False),
    "compile": Peer(_compile),
    "compile-frozen": Peer(_compile, default_on=("cpu",), frozen_on=("cpu", "gpu")),
    "compile-reduce-overhead": Peer(partial(_compile, mode="reduce-overhead"), default_on=("gpu",)),
    # On a CPU, Inductor tunes matrix products only for frozen weights.
    "compile-max-autotune": Peer(partial(_compile, mode="max-autotune"), default_on=("gpu",), frozen_on=("cpu",)),
    "repeated-blocks": Peer(_compile_repeated_blocks, why_not=_declares_no_blocks),
    OURS: Peer(_optimize, counters=_graph_counts),
    "hotblocks-static": Peer(partial(_optimize, shapes="static"), default_on=(), counters=_graph_counts),
    "hotblocks-dynamic": Peer(partial(_optimize, shapes="dynamic"), default_on=(), counters=_graph_counts),
    "hotblocks-lora": Peer(_optimize_with_lora, default_on=(), counters=_graph_counts),
}


def choose_peers(asked: str | None, device: str) -> list[str]:
    """Names from a comma list, or the device's defaults. Eager is always first: ratios and verdicts need it."""
    if asked is None:
        return [name for name, peer in PEERS.items() if _kind(device) in peer.default_on]
    return list(dict.fromkeys([BASELINE, *parse_names(asked, PEERS)]))


def parse_names(asked: str, known: Collection[str]) -> list[str]:
    names = [name.strip() for name in asked.split(",")]
    for name in names:
        if name not in known:
            raise HotblocksError(f"There is no peer {name!r}. Give --peers a comma list of {', '.join(known)}.")
    return names

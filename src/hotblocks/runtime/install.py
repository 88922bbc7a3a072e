"""Puts runners into a model, under any hooks that it has, and takes them out again."""

from __future__ import annotations

from typing import Any

from torch import nn

from hotblocks import _torch, survey
from hotblocks.options import Options
from hotblocks.runtime.runner import Runner
from hotblocks.runtime.session import Session


def session_of(model: nn.Module) -> Session | None:
    return vars(model).get("_hotblocks")


def install(model: nn.Module, name: str, options: Options) -> Session:
    session = session_of(model) or Session(options)
    session.configure(options)
    uninstall(model)
    vars(model)["_hotblocks"] = session
    if not options.compile:
        return session
    if _unwrap_children(model) + sum(map(_torch.undo_compile_in_place, model.modules())):
        session.note(f"Took torch.compile off {name}, to compile it block by block.")
    regions = survey.find_regions(model)
    for region in regions:
        runner = Runner(region.module, f"{name}.{region.path}".rstrip("."), region.symbolic, session)
        if not _set_innermost_forward(region.module, runner):
            reason = "its `forward` was replaced by other code. Override it in a subclass instead"
            del session.not_called[runner.name]
            session.fall_back(runner.name, type(region.module).__name__, reason)
    if regions[0].path:
        share = survey.count_weights(region.module for region in regions) / max(survey.count_weights([model]), 1)
        session.note(f"{name}: {len(regions)} blocks hold {share:.0%} of the weights. The layers round them run eager.")
    return session


def uninstall(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop("_hotblocks", None)
        if isinstance(vars(module).get("forward"), Runner):
            del module.forward
        for table, key in _forward_slots(module):
            if isinstance(table[key], Runner):
                table[key] = type(module).forward.__get__(module)


def _unwrap_children(model: nn.Module) -> int:
    """Undo `blocks[i] = torch.compile(blocks[i])`. Returns how many there were."""
    count = 0
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if (inner := _torch.unwrap_compiled(child)) is not child:
                setattr(parent, name, inner)
                count += 1
    return count


def _set_innermost_forward(module: nn.Module, runner: Runner) -> bool:
    own_forward = type(module).forward.__get__(module)
    vars(module).setdefault("forward", own_forward)
    slots = [(table, key) for table, key in _forward_slots(module) if table[key] == own_forward]
    for table, key in slots:
        table[key] = runner
    return bool(slots)


def _forward_slots(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Where a module's `forward` can be: on it, or wherever accelerate's and diffusers' hooks keep what they wrap."""
    slots = [(vars(module), "forward"), (vars(module), "_old_forward")]
    for link in getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ()):
        slots += [(vars(link), "forward"), (vars(link), "original_forward")]
    return [(table, key) for table, key in slots if key in table]

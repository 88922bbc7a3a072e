"""Puts runners into a model, and takes them out again."""

from __future__ import annotations

from torch import nn

from hotblocks import _torch, survey
from hotblocks.options import Options
from hotblocks.runtime import channels_last, forwards, step_cache, tiling
from hotblocks.runtime.runner import Runner
from hotblocks.runtime.session import Session


def session_of(model: nn.Module) -> Session | None:
    return vars(model).get("_hotblocks")


def install(model: nn.Module, name: str, options: Options, *, cut: bool) -> Session:
    session = session_of(model) or Session(options)
    uninstall(model)
    session.configure(options)
    vars(model)["_hotblocks"], session.name = session, name
    if options.compile and _unwrap_children(model) + sum(map(_torch.undo_compile_in_place, model.modules())):
        session.note(f"Took torch.compile off {name}, to compile it block by block.")
    place_runners(model, session, cut=cut)
    return session


def place_runners(model: nn.Module, session: Session, *, cut: bool) -> None:
    """`cut` is for a model that streams."""
    forwards.remove(model)
    session.is_cut, session.not_called, session.installation = cut, {}, object()
    session.families.clear()
    if session.options.compile and session.options.bundle is None:
        _put_runners(model, session, cut=cut)
    step_cache.install(model, session)


def _put_runners(model: nn.Module, session: Session, *, cut: bool) -> None:
    name = session.name
    # Inside a wrapper round the whole model, as accelerate's mixed precision adds, or among FSDP's hooks on its blocks.
    by_blocks = cut or forwards.is_replaced(model) or any(map(survey.is_sharded, model.modules()))
    regions = survey.streamed_regions(model) if by_blocks else survey.find_regions(model)
    for region in regions:
        symbolic = {"dynamic": True, "static": False}.get(session.options.shapes, region.symbolic)
        kind = (not region.path and step_cache.runner_kind(model, session.options)) or Runner
        runner = kind(region.module, f"{name}.{region.path}".rstrip("."), symbolic, session)
        if not forwards.put_innermost(runner):
            del session.not_called[runner.name]
            session.fall_back_for_replaced_forward(runner.name, region.module)
    if regions[0].path:
        session.note_share(name, model, regions)


def uninstall(model: nn.Module) -> None:
    for module in model.modules():
        if session := vars(module).pop("_hotblocks", None):
            session.installation = object()
            channels_last.uninstall(session.channels_last)
            if session.pager:
                session.pager.leave(module)
    forwards.remove(model)
    tiling.uninstall(model)


def _unwrap_children(model: nn.Module) -> int:
    """Undo `blocks[i] = torch.compile(blocks[i])`. Returns how many there were."""
    count = 0
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if (inner := _torch.unwrap_compiled(child)) is not child:
                setattr(parent, name, inner)
                count += 1
    return count

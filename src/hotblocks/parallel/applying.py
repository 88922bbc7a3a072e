"""What the `parallel` option does to a pipeline or module."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import nn

from hotblocks import launch
from hotblocks.errors import HotblocksError
from hotblocks.options import Options
from hotblocks.parallel.devices import own_device
from hotblocks.placement import Placement

if TYPE_CHECKING:
    from hotblocks.loading import Checkpoint
    from hotblocks.runtime.session import Session

# Imported only where it is used, since it brings in diffusers' attention and torch.distributed.
_CONTEXT = "hotblocks.parallel.context"


def placed(placement: Placement, options: Options, current: torch.device) -> Placement:
    """On this rank's own device, with the other ranks met."""
    if options.parallel is None or not launch.has_others():
        return placement
    from hotblocks.parallel.ranks import join

    join()
    device = placement.device or current
    own = own_device(device, was_named=re.search(r":\d", str(options.device)) is not None)
    if own == device:
        return placement
    notes = tuple(note.replace(str(device), str(own)) for note in placement.notes)
    return replace(placement, device=own, notes=notes)


def check_checkpoint(checkpoint: Checkpoint, options: Options) -> None:
    if options.parallel == "context":
        from hotblocks.parallel import context

        context.check_classes({name: stored.model_class for name, stored in checkpoint.models.items()})


def check(components: Mapping[str, nn.Module], options: Options) -> None:
    if options.parallel == "context":
        from hotblocks.parallel import context

        if options.cuda_graphs:
            raise HotblocksError(
                'With parallel="context" a block waits for the other ranks on the host, which a CUDA graph cannot '
                "replay. Leave cuda_graphs (--cuda-graphs) out."
            )
        context.check(components, compiles=options.compile)


def options_for(model: nn.Module, options: Options) -> Options:
    return replace(options, cuda_graphs=False) if _is_split(model, options) else options


def install(model: nn.Module, session: Session, *, tells: bool) -> None:
    """Replaces what an earlier call did. `tells` is false for a text encoder or VAE, so that a warning comes once."""
    uninstall(model)
    options = session.options
    if options.parallel and tells and not launch.has_others():
        session.notify(f'There is only one rank, so parallel="{options.parallel}" has nothing to share out.')
    if _is_split(model, options):
        from hotblocks.parallel.agreement import sum_over_ranks

        sys.modules[_CONTEXT].install(model)
        session.sum_over_ranks = sum_over_ranks
        session.note(
            f"{session.name}: its tokens are split across {launch.world_size()} ranks, which rules out CUDA graphs."
        )


def uninstall(model: nn.Module) -> None:
    if _CONTEXT in sys.modules:
        sys.modules[_CONTEXT].uninstall(model)


def _is_split(model: nn.Module, options: Options) -> bool:
    return options.parallel == "context" and launch.has_others() and bool(sys.modules[_CONTEXT].plan_of(model))

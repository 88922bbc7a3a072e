"""What the `parallel` option does to a pipeline or module."""

from __future__ import annotations

import sys
from collections.abc import Mapping

from torch import nn

from hotblocks import launch
from hotblocks.options import Options
from hotblocks.runtime.state import ComponentState

# Imported only where it is used, since it brings in diffusers' attention and torch.distributed.
_CONTEXT = "hotblocks.parallel.context"


def check_classes(classes: Mapping[str, type], options: Options) -> None:
    """Refuses what can be refused from a checkpoint's headers."""
    if options.parallel == "context":
        from hotblocks.parallel import context

        context.check_classes(classes)


def check(components: Mapping[str, nn.Module], options: Options) -> None:
    if options.parallel == "context":
        from hotblocks.parallel import context

        context.check(components, compiles=options.compile)


def install(model: nn.Module, state: ComponentState, *, is_split: bool, tells: bool) -> None:
    """Splits a model's tokens across the ranks if `is_split`, in place of what an earlier call did.

    `tells` is false for a text encoder or VAE, so that a warning comes once.
    """
    uninstall(model)
    options = state.options
    if options.parallel and tells and not launch.has_others():
        state.notify(f'There is only one rank, so parallel="{options.parallel}" has nothing to share out.')
    if is_split:
        from hotblocks.parallel.agreement import sum_over_ranks

        sys.modules[_CONTEXT].install(model)
        state.sum_over_ranks = sum_over_ranks
        state.note(
            f"{state.name}: its tokens are split across {launch.world_size()} ranks, which rules out CUDA graphs."
        )


def uninstall(model: nn.Module) -> None:
    if _CONTEXT in sys.modules:
        sys.modules[_CONTEXT].uninstall(model)


def is_split(model: nn.Module, options: Options) -> bool:
    return options.parallel == "context" and launch.has_others() and bool(sys.modules[_CONTEXT].plan_of(model))

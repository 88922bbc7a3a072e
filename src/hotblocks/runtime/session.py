"""What one optimised model shares among its blocks: options, graphs, and the record of what happened."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from hotblocks import survey
from hotblocks.adapters import Families
from hotblocks.compiler.library import Library
from hotblocks.compiler.training import TrainingLibrary
from hotblocks.errors import HotblocksError, HotblocksWarning
from hotblocks.options import Options
from hotblocks.runtime.accelerator import GRAPH_POOLS
from hotblocks.runtime.captures import SharedCaptures
from hotblocks.runtime.cuda_graphs import CudaGraphs
from hotblocks.runtime.forwards import own_forward
from hotblocks.runtime.report import EagerRecord, GraphRecord, summarise

if TYPE_CHECKING:
    from hotblocks.runtime.pager import Pager

# On a GPU, these modes mean CUDA graphs, which are ours to capture. What is left of each is for the back end.
_GRAPH_MODES = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}
_COPIED = ("name", "pager", "is_cut", "channels_last", "sum_over_ranks")


class Session:
    def __init__(self, options: Options) -> None:
        self.name = ""  # the model's, in reports
        self.library = Library(self.notify)
        self.training = TrainingLibrary()
        self.families = Families()
        self.installation = object()  # replaced whenever the runners are
        self.fixed_numbers: set[str] = set()  # the keys of blocks whose int arguments have to be compiled in
        self.captures = SharedCaptures()
        self.impure: dict[
            type, str
        ] = {}  # the classes of blocks that were taken for pure, and what they proved to have
        self.configure(options)

    def configure(self, options: Options) -> None:
        """Start afresh with new options. Graphs stay, and serve again where the options leave them valid."""
        self.options = options
        self.pager: Pager | None = None
        self.pipeline: Callable[[], Any] | None = None  # a weak reference to the one that it was optimised in
        self.sum_over_ranks: Callable[[list[float]], list[float]] | None = None  # if they share each call
        self.is_cut = False  # whether its regions are those of a model that streams
        self.compile_mode = _GRAPH_MODES.get(options.mode, options.mode)
        self.notes: dict[str, None] = {}
        self.not_called: dict[str, None] = {}
        self.channels_last: list[nn.Module] = []  # the layers whose weights were laid out so
        self.bundled: list[GraphRecord] = []
        self._eager: dict[str, dict[str, None]] = defaultdict(dict)
        self.library.forget_failures()
        self.training.forget_failures()
        self.captures.failures.clear()
        wanted = options.cuda_graphs
        if wanted is None and options.mode != "default":
            wanted = options.mode in _GRAPH_MODES
        self._graphs_wanted = wanted
        self.cuda_graphs = CudaGraphs(always=bool(wanted), notify=self.notify, note=self.note)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of a model finds its graphs in the store again.
        return Session, (self.options,), {name: getattr(self, name) for name in _COPIED}

    def uses_cuda_graphs(self, device: torch.device) -> bool:
        if device.type in GRAPH_POOLS:
            return self._graphs_wanted is not False
        if self._graphs_wanted:
            tell = self.notify if self.options.cuda_graphs else self.note
            tell(f"No CUDA graphs, since the model is on {device}.")
        return False

    def keeps_adapters_padded(self, block: nn.Module) -> bool:
        """Whether a block gets its own padded copy of its LoRA factors, which saves a GPU a copy at each call."""
        weight = next(block.parameters(), None)
        plan = self.pager.plan if self.pager else None
        has_budget = plan is not None and (plan.streams or self.options.memory not in (None, "auto"))
        return weight is not None and weight.device.type in GRAPH_POOLS and not has_budget

    def note(self, message: str) -> None:
        self.notes[message] = None

    def notify(self, message: str) -> None:
        """Note it, and warn the first time."""
        if message not in self.notes:
            self.note(message)
            warnings.warn(message, HotblocksWarning, stacklevel=2)

    def fall_back(self, name: str, kind: str, reason: str, cause: BaseException | None = None) -> None:
        """A block is about to run eager. Blocks that do so for one reason share one warning."""
        if self.options.strict:
            raise HotblocksError(f"{name} ({kind}) cannot be compiled: {reason}.") from cause
        is_news = reason not in self._eager
        self._eager[reason][name] = None
        if is_news:
            warnings.warn(f"{name} ({kind}) runs eager: {reason}.", HotblocksWarning, stacklevel=2)

    def run_eager(
        self, name: str, module: nn.Module, failure: Exception, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """For a block that Dynamo failed on. Only if its own code runs is that failure reported, and remembered."""
        try:
            result = own_forward(module)(*args, **kwargs)
        except (RuntimeError, TypeError, ValueError, LookupError):  # The call was at fault; a sound one may compile.
            self.training.forget_failures()
            self.captures.failures.clear()
            raise
        self.fall_back(name, type(module).__name__, str(failure), failure.__cause__)
        return result

    def fall_back_for_replaced_forward(self, name: str, module: nn.Module) -> None:
        reason = "its `forward` was replaced by other code. Override it in a subclass instead"
        self.fall_back(name, type(module).__name__, reason)

    def has_run_eager(self, name: str) -> bool:
        return any(name in names for names in self._eager.values())

    def note_share(self, name: str, model: nn.Module, regions: Sequence[survey.Region]) -> None:
        share = survey.count_weights(region.module for region in regions) / max(survey.count_weights([model]), 1)
        self.note(f"{name}: {len(regions)} blocks hold {share:.0%} of the weights. The layers round them run eager.")

    def eager_records(self) -> list[EagerRecord]:
        return [EagerRecord(summarise(list(names)), reason, by_design=False) for reason, names in self._eager.items()]

    def graph_records(self) -> list[GraphRecord]:
        for_training = [
            GraphRecord(
                summarise(list(graph.users)), len(graph.users), graph.backend, "compiled", took, graph.reason, []
            )
            for graph in self.training.graphs
            if graph.users
            for took in graph.builds
        ]
        for_inference = [
            GraphRecord(
                name=summarise(list(obtained.users)),
                blocks=len(obtained.users),
                backend=obtained.backend,
                source="compiled" if obtained.why_compiled else "store",
                seconds=obtained.seconds,
                reason=obtained.why_compiled or "",
                rewrites=list(obtained.graph.rewrites),
            )
            for obtained in self.library.obtained
        ]
        return self.bundled + for_training + for_inference

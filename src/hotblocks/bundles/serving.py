"""Runs a bundle's graphs in place of a model's own code, for as long as it is the model that they were made from."""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hotblocks import _torch
from hotblocks.bundles import identity, machine
from hotblocks.bundles.arguments import Arguments, by_name, call, tensors, with_masks
from hotblocks.bundles.eager_check import EagerCheck
from hotblocks.bundles.folder import Bundle
from hotblocks.bundles.form import MisfitError
from hotblocks.bundles.graphs import LoadedGraph
from hotblocks.bundles.identity import Attributes, ChangeDetector, Identity
from hotblocks.bundles.ranges import describe
from hotblocks.dtypes import dtype_name
from hotblocks.errors import CannotCompileError, HotblocksError, first_line, is_out_of_memory
from hotblocks.memory.streamed import StreamedTensor
from hotblocks.model.casting import weights_to_cast
from hotblocks.model.chain import CallKind, Executor, ForwardCall, Installation, attach, is_replaced
from hotblocks.model.components import main_weight
from hotblocks.reports import GraphRecord, summarise
from hotblocks.runtime.state import ComponentState, state_of

_FIX = "Undo that, export again, or leave the bundle out"


def match(bundle: Bundle, components: Mapping[str, nn.Module], device: torch.device) -> dict[str, Serving]:
    """Pairs components with the bundle's models, checking all that needs no weight. A lone module goes by its class."""
    with bundle.reading():
        if reason := machine.mismatch(bundle.manifest, device):
            raise bundle.refusal(reason)
        found = {}
        for key, facts in bundle.manifest["models"].items():
            alike = [name for name, model in components.items() if type(model).__name__ == facts["class"]]
            if key in alike or (len(alike) == 1 and alike[0] not in bundle.manifest["models"]):
                name = key if key in alike else alike[0]
                found[name] = Serving(bundle, key, components[name])
            elif len(components) > 1 or len(bundle.manifest["models"]) == 1:
                raise bundle.refusal(
                    f"it holds a {facts['class']} as {key}, and this model has none. Use its own model"
                )
        if not found:
            raise bundle.refusal(f"it holds no {' or '.join(components)}. Use its own model")
        bundle.check_files()
    return found


class Serving:
    """Runs one denoiser from a bundle, and checks before each call that it is still the model that was exported."""

    def __init__(self, bundle: Bundle, key: str, model: nn.Module) -> None:
        self.bundle, self.key, self.model = bundle, key, model
        self.notices: list[str] = []
        self.aside: str | None = None  # why the model runs its own code for now
        self.eager_check: EagerCheck | None = None
        self._facts = bundle.manifest["models"][key]
        self._masks, self._limits = dict(self._facts["masks"]), dict(self._facts["limits"])
        self._lock = threading.Lock()
        self._known: Identity | None = None
        self._exported_private: dict[str, str] = {}
        self._detectors: dict[str, ChangeDetector] = {}
        self._device: torch.device | None = None
        self._graphs: dict[str, list[LoadedGraph]] = {}
        self._functions: dict[tuple[str, LoadedGraph], _torch.Function] = {}
        self._records: list[GraphRecord] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Serving, (self.bundle, self.key, self.model)

    def admit(self, device: torch.device, dtype: torch.dtype | None, *, strict: bool) -> None:
        """Refuse a model that would not be the bundle's once it is placed. This changes nothing in it."""
        cast = set(map(id, weights_to_cast(self.model, dtype)))

        def placed(tensor: Tensor) -> Tensor:
            values = tensor.read() if isinstance(tensor, StreamedTensor) else tensor
            return values.detach().to(dtype) if id(tensor) in cast else values

        with self._lock, self.bundle.reading():
            if is_replaced(self.model):
                raise self._replaced()
            self._refuse(identity.obstacle(self.model, may_stream=True) or self._difference_from_export(placed))
            self._refuse(self.aside if strict else None)
            self._load(device)

    def install(self, state: ComponentState) -> None:
        """Puts the bundle's executors in the model, which must have been admitted and placed."""
        self.place(state.installation)
        self._detectors = self._new_detectors()
        state.bundled = self._records
        if self.aside:
            self.stand_aside()
            return
        for note in (f"{state.name} runs from the bundle {self.bundle.folder}.", *self._facts["notes"]):
            state.note(note)
        for notice in self.notices:
            state.notify(notice)

    def place(self, installation: Installation) -> None:
        for path in dict.fromkeys(("", *self._graphs)):
            if is_replaced(module := self.model.get_submodule(path)):
                raise self._replaced()
            attach(module, installation).put("executor", _BundleExecutor(path, self))

    def stand_aside(self) -> None:
        state = state_of(self.model)
        if state is None:
            self._refuse(self.aside)
        else:
            reason = f"the bundle {self.bundle.folder} is not used, since {self.aside}"
            state.fall_back(state.name, type(self.model).__name__, reason)

    def verify(self, path: str = "") -> None:
        """Checks the model before a call of the layer at `path`. Weights are read at first, and after a change."""
        self._refuse(identity.mode_obstacle())
        with self._lock:
            old = self._detectors
            if old and not (path in old and old[path].may_have_changed()):
                return
            with self.bundle.reading():
                keeps_weights = bool(old) and all(detector.has_same_weights() for detector in old.values())
                self._refuse(identity.obstacle(self.model) or self._difference(keeps_weights))
                new = self._new_detectors()
                if any(detector.code.digest != new[at].code.digest for at, detector in old.items()):
                    raise self.bundle.refusal(f"the code of {self.key} has been changed since it was loaded. {_FIX}")
                if not keeps_weights:
                    self._functions = {}
                    self._load(main_weight({"": self.model}).device)
            self._detectors = new

    def enter(self, arguments: Arguments) -> Arguments:
        arguments = with_masks(arguments, self._masks)
        for name, tensor in tensors(arguments).items():
            for axis, (size, limit) in enumerate(zip(tensor.shape, self._limits.get(name, ()), strict=False)):
                if not limit["least"] <= size <= limit["most"]:
                    terms = " or ".join(limit["terms"]).replace("tokens", "number of tokens")
                    cause = f"the {terms} is" if terms else "a size is"
                    takes = " to ".join(map(str, dict.fromkeys((limit["least"], limit["most"]))))
                    if axis == 0 and limit["least"] in (2 * size, size / 2) and not limit["terms"]:
                        takes += " (guidance doubles some pipelines' batch)"
                    raise self._misfit(f"{cause} out of range, as {name}.shape[{axis}] is {size} and must be {takes}")
        return arguments

    def run(self, path: str, module: nn.Module, arguments: Arguments) -> Any:
        misfit = None
        for graph in self._graphs.get(path, ()):
            try:
                inputs = graph.inputs(module, arguments)
                if (function := self._functions.get((path, graph))) is None:
                    function = self._functions[path, graph] = self._loading(graph.function, module, inputs)
            except MisfitError as error:
                misfit = misfit or error
                continue
            except ValueError as error:
                raise self.bundle.damage(f"its manifest makes no sense ({first_line(error)})") from error
            with torch.autocast(inputs[0].device.type, enabled=False):
                outputs = function(inputs)
                try:
                    if self.eager_check:
                        self.eager_check.check(path, graph, module, arguments, outputs)
                except CannotCompileError as error:
                    where = f"{self.key}.{path}".rstrip(".")
                    raise self.bundle.refusal(f"in {where}, {error}. {_FIX}") from error
            return graph.result(module, arguments, outputs)
        if misfit is not None:
            raise self._misfit(str(misfit))
        return call(module, arguments)  # the layers round the blocks

    def _misfit(self, how: str) -> HotblocksError:
        ranges = describe(self.bundle.manifest["ranges"])
        return self.bundle.refusal(f"for {self.key}, {how}. It serves {ranges}. Change the call, or export again")

    def _refuse(self, reason: str | None) -> None:
        if reason:
            raise self.bundle.refusal(f"in {self.key}, {reason}")

    def _replaced(self) -> HotblocksError:
        return self.bundle.refusal(f"the `forward` of {self.key} was replaced by other code. {_FIX}")

    def _new_detectors(self) -> dict[str, ChangeDetector]:
        served = {path for graph in self._facts["graphs"] for path in graph["serves"]}
        return {path: ChangeDetector(self.model.get_submodule(path)) for path in sorted(served)}

    def _other_dtype(self, placed: Callable[[Tensor], Tensor]) -> str | None:
        dtype = dtype_name(placed(main_weight({"": self.model})).dtype)
        if dtype != self._facts["dtype"]:
            return f"the weights are in {dtype}, and it was made for {self._facts['dtype']}. Use that dtype"
        return None

    def _difference(self, keeps_weights: bool) -> str | None:
        if self._known is None:
            return self._difference_from_export(_as_it_is)
        if reason := self._other_dtype(_as_it_is):
            return reason
        then, now = self._known.attributes, Attributes(self.model)
        private = now.that_code_reads(now.private)
        is_as_exported = self.aside and private == self._exported_private
        reason = (
            identity.other_settings(then.settings, now.settings)
            or identity.other_settings(then.objects, now.objects)
            or (None if is_as_exported else identity.other_settings(now.that_code_reads(then.private), private))
            or (None if keeps_weights else identity.other_weights(self._known.weights, Identity(self.model).weights))
        )
        if reason:
            return f"{reason}. {_FIX}"
        if is_as_exported:
            self.aside, self._known.attributes = None, now
        if self.eager_check or now.is_foreign:  # What it has vouched for may be gone.
            self.eager_check = EagerCheck(self._facts, self.bundle.manifest["backend"], every_call=now.is_foreign)
        return None

    def _difference_from_export(self, placed: Callable[[Tensor], Tensor]) -> str | None:
        if reason := self._other_dtype(placed):
            return reason
        known, backend = Identity(self.model, placed), self.bundle.manifest["backend"]
        then, now = json.loads(self.bundle.path(self._facts["identity"]).read_bytes()), known.to_json()
        # The first release's bundles have only the settings.
        pairs = {kind: (then.get(kind, now[kind]), now[kind]) for kind in ("settings", "objects", "private")}
        pairs["private"] = tuple(map(known.attributes.that_code_reads, pairs["private"]))  # type: ignore[assignment]
        made_with, installed = self.bundle.manifest["made_with"], machine.versions(backend)
        # Releases add and drop attributes, so between two of them only those that both have can be compared.
        if newer := [name for name in ("torch", "diffusers") if made_with[name] != installed[name]]:
            unshared = {name.rpartition(".")[2] for one, other in pairs.values() for name in one.keys() ^ other.keys()}
            if unshared:
                self.notices.append(
                    f"The bundle was made with {newer[0]} {made_with[newer[0]]}. These settings of {self.key} cannot "
                    f"be compared, so its first call is checked against eager: {', '.join(sorted(unshared))}."
                )
            pairs = {kind: _in_both(*pair) for kind, pair in pairs.items()}
        reason = (
            identity.other_weights(then["weights"], now["weights"])
            or identity.other_settings(*pairs["settings"])
            or identity.other_settings(*pairs["objects"])
            or identity.other_computed(then.get("computed", {}), now["computed"])
        )
        if reason:
            return f"{reason}. {_FIX}"
        self._known, self._exported_private = known, pairs["private"][0]
        # A private attribute may be no more than a note, which is no reason to stop a program.
        self.aside = (reason := identity.other_settings(*pairs["private"])) and f"{reason}. {_FIX}"
        is_settled = then.get("foreign") is False and then["computed_exactly"] == now["computed_exactly"] and not newer
        if now["foreign"] or not is_settled:
            self.eager_check = EagerCheck(self._facts, backend, every_call=now["foreign"])
        return None

    def _load(self, device: torch.device) -> None:
        if device == self._device:
            return
        manifest, graphs, records = self.bundle.manifest, dict[str, list[LoadedGraph]](), []
        if reason := machine.mismatch(manifest, device):
            raise self.bundle.refusal(reason)
        for facts in self._facts["graphs"]:
            start = time.perf_counter()
            graph = self._loading(LoadedGraph, facts, manifest["backend"], self.bundle.path(facts["folder"]), device)
            for path in facts["serves"]:
                graphs.setdefault(path, []).append(graph)
            names, took = [f"{self.key}.{path}".rstrip(".") for path in facts["serves"]], time.perf_counter() - start
            records.append(
                GraphRecord(summarise(names), len(names), manifest["backend"], "bundle", took, "", facts["rewrites"])
            )
        self._device, self._graphs, self._records[:] = device, graphs, records
        if (threads := manifest["hardware"].get("threads", 0)) not in (0, torch.get_num_threads()):
            self.notices.append(
                f"The bundle's loops are cut for {threads} threads, and torch has {torch.get_num_threads()} here. "
                "For full speed, export with as many as will run it."
            )

    def _loading(self, load: Callable[..., Any], *operands: Any) -> Any:
        try:
            return load(*operands)
        except Exception as error:
            if isinstance(error, MisfitError) or is_out_of_memory(error):
                raise
            backend = self.bundle.manifest["backend"]
            runtime = machine.RUNTIMES[backend]
            then, now = self.bundle.manifest["made_with"][runtime], machine.versions(backend)[runtime]
            made = f". It was made with {runtime} {then}: install that, or export again" if then != now else ""
            cause = str(error) if isinstance(error, CannotCompileError) else first_line(error)
            raise self.bundle.refusal(f"{runtime} {now} cannot load it ({cause}){made}") from error


def _as_it_is(tensor: Tensor) -> Tensor:
    return tensor


def _in_both(one: dict[str, str], other: dict[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    names = [name for name in one if name in other]
    return {name: one[name] for name in names}, {name: other[name] for name in names}


class _BundleExecutor(Executor):
    """Runs one layer from a bundle. The model's own is at the empty path, and checks the call's sizes."""

    def __init__(self, path: str, serving: Serving) -> None:
        self._path, self._serving = path, serving

    def __call__(self, forward: ForwardCall) -> Any:
        if forward.kind is CallKind.TRACED:  # The tracer cannot see into compiled code.
            return forward.eagerly()
        module, serving = forward.chain.module, self._serving
        arguments = by_name(module, forward.args, forward.kwargs)
        if forward.kind is CallKind.TRAINING:
            raise serving.bundle.refusal("it has no backward pass. Use torch.no_grad(), or leave it out")
        serving.verify(self._path)
        if serving.aside:
            serving.stand_aside()
            return call(module, arguments)
        return serving.run(self._path, module, arguments if self._path else serving.enter(arguments))

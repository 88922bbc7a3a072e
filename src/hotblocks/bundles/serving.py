"""Runs a bundle's graphs in place of a model's own code, for as long as it is the model that they were made from."""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from hotblocks import _torch, survey
from hotblocks.bundles import identity, machine
from hotblocks.bundles.arguments import Arguments, by_name, call, tensors, with_masks
from hotblocks.bundles.folder import Bundle
from hotblocks.bundles.form import MisfitError
from hotblocks.bundles.graphs import LoadedGraph
from hotblocks.bundles.identity import Identity, Sentry
from hotblocks.bundles.ranges import describe
from hotblocks.dtypes import dtype_name
from hotblocks.errors import CannotCompileError, HotblocksError, first_line, is_out_of_memory
from hotblocks.runtime import forwards
from hotblocks.runtime.report import GraphRecord, summarise
from hotblocks.runtime.session import Session
from hotblocks.runtime.training import needs_gradients

_FIX = "Undo that, export again, or leave the bundle out"


def match(bundle: Bundle, components: Mapping[str, nn.Module], device: torch.device) -> dict[str, Serving]:
    """By component, all that can be checked without reading a weight. A module on its own is known by its class."""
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
    def __init__(self, bundle: Bundle, key: str, model: nn.Module) -> None:
        self.bundle, self.key, self.model = bundle, key, model
        self.notices: list[str] = []
        self._facts = bundle.manifest["models"][key]
        self._masks, self._limits = dict(self._facts["masks"]), dict(self._facts["limits"])
        self._lock = threading.Lock()
        self._known: Identity | None = None
        self._sentry: Sentry | None = None
        self._device: torch.device | None = None
        self._graphs: dict[str, list[LoadedGraph]] = {}
        self._functions: dict[tuple[str, LoadedGraph], _torch.Function] = {}
        self._records: list[GraphRecord] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Serving, (self.bundle, self.key, self.model)

    def install(self, session: Session) -> None:
        self.place()
        session.bundled = self._records
        for note in (f"{session.name} runs from the bundle {self.bundle.folder}.", *self._facts["notes"]):
            session.note(note)
        for notice in self.notices:
            session.notify(notice)

    def place(self) -> None:
        for path in dict.fromkeys(("", *self._graphs)):
            if not forwards.put_innermost(_Served(self.model.get_submodule(path), path, self)):
                raise self.bundle.refusal(f"the `forward` of {self.key} was replaced by other code. {_FIX}")

    def verify(self) -> None:
        """Reads the weights the first time, and again only if they may have changed."""
        with self._lock:
            old = self._sentry
            if old is not None and not old.is_alarmed():
                return
            with self.bundle.reading():
                served = {path for graph in self._facts["graphs"] for path in graph["serves"]}
                keeps_weights = old is not None and old.has_same_weights()
                if reason := identity.obstacle(self.model) or self._difference(keeps_weights):
                    raise self.bundle.refusal(f"in {self.key}, {reason}")
                sentry = Sentry([self.model.get_submodule(path) for path in sorted(served)])
                if old is not None and old.code.digest != sentry.code.digest:
                    raise self.bundle.refusal(f"the code of {self.key} has been changed since it was loaded. {_FIX}")
                if not keeps_weights:
                    self._functions = {}
                    self._load(survey.main_weight({"": self.model}).device)
            self._sentry = sentry

    def enter(self, arguments: Arguments) -> Arguments:
        self.verify()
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
                return graph.result(module, arguments, function(inputs))
        if misfit is not None:
            raise self._misfit(str(misfit))
        return call(module, arguments)  # the layers round the blocks

    def _misfit(self, how: str) -> HotblocksError:
        ranges = describe(self.bundle.manifest["ranges"])
        return self.bundle.refusal(f"for {self.key}, {how}. It serves {ranges}. Change the call, or export again")

    def _difference(self, keeps_weights: bool) -> str | None:
        dtype = dtype_name(survey.main_weight({"": self.model}).dtype)
        if dtype != self._facts["dtype"]:
            return f"the weights are in {dtype}, and it was made for {self._facts['dtype']}. Use that dtype"
        if self._known is None:
            now = Identity(self.model)
            reason = self._difference_from_export(now.to_json())
            self._known = None if reason else now
        else:
            weights = self._known.weights if keeps_weights else Identity(self.model).weights
            reason = identity.other_settings(self._known.settings, identity.settings_of(self.model))
            reason = reason or identity.other_weights(self._known.weights, weights)
        return reason and f"{reason}. {_FIX}"

    def _difference_from_export(self, now: dict[str, Any]) -> str | None:
        then = json.loads(self.bundle.path(self._facts["identity"]).read_bytes())
        before, after = then["settings"], now["settings"]
        made_with, installed = self.bundle.manifest["made_with"], machine.versions(self.bundle.manifest["backend"])
        # Releases add and drop attributes, so between two of them only those that both have can be compared.
        if newer := [name for name in ("torch", "diffusers") if made_with[name] != installed[name]]:
            if unshared := sorted({name.rpartition(".")[2] for name in before.keys() ^ after.keys()}):
                self.notices.append(
                    f"The bundle was made with {newer[0]} {made_with[newer[0]]}, and runs {self.key} as it was then. "
                    f"These settings cannot be compared, and so have no effect on it: {', '.join(unshared)}."
                )
            before, after = ({name: each[name] for name in before if name in after} for each in (before, after))
        return (
            identity.other_weights(then["weights"], now["weights"])
            or identity.other_settings(before, after)
            or identity.other_computed(then.get("computed", {}), now["computed"])
        )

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


class _Served(forwards.StandIn):
    """The model's own stand-in, at the empty path, checks each call."""

    def __init__(self, module: nn.Module, path: str, serving: Serving) -> None:
        self.module, self._path, self._serving = module, path, serving

    def __reduce__(self) -> tuple[Any, ...]:
        return _Served, (self.module, self._path, self._serving)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or _torch.is_being_traced():  # which cannot see into compiled code
            return type(self.module).forward(self.module, *args, **kwargs)
        arguments = by_name(self.module, args, kwargs)
        if needs_gradients(self.module, args, kwargs):
            raise self._serving.bundle.refusal("it has no backward pass. Use torch.no_grad(), or leave it out")
        if not self._path:
            arguments = self._serving.enter(arguments)
        return self._serving.run(self._path, self.module, arguments)

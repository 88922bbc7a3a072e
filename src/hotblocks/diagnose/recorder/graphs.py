"""Writes a compile's graphs and kernels as soon as they exist, so that a debugger can stop in their first run."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hotblocks import _torch
from hotblocks.diagnose.recorder import breakpoints
from hotblocks.diagnose.recorder.folder import DumpFolder, as_comment
from hotblocks.diagnose.recorder.records import Compile, Dump, Recording

TEXTS = {
    "captured_graph": "The graph that was captured from",
    "forward_graph": "The forward graph, in ATen operations, of",
    "backward_graph": "The backward graph, in ATen operations, of",
    "kernels": "The generated kernels of",
    "backward_kernels": "The generated kernels for the backward pass of",
    "cpp_kernels": "The generated kernels of",
    "cpp_wrapper": "The generated code that calls the kernels of",
}
_REPLACED = {
    "captured_graph": "Compiled code runs in its place, except inside depyf.debug() while pdb has a breakpoint here.",
    "forward_graph": 'Kernels run in its place. To stop here, compile with backend="aot_eager".',
}


class GraphFiles:
    """Collects the texts of each compile's graphs and kernels, and writes them as dumps."""

    def __init__(self, recording: Recording, folder: DumpFolder, undo: ExitStack) -> None:
        self._recording, self._folder, self._undo = recording, folder, undo
        self._unwritten: dict[Compile, dict[tuple[str, str], Any]] = {}

    def hear(self, record: Compile, kind: str, text: str, fields: Any = None) -> None:
        if kind == "captured_graph":  # Dynamo may start over even after the back end has run
            self._unwritten.pop(record, None)
        if kind == "kernels" and re.search(r"^# AOT ID: .*_backward", text, re.MULTILINE):
            kind = "backward_kernels"
        if text.strip():
            self._unwritten.setdefault(record, {})[kind, text] = fields

    def write(self, record: Compile, stem: str) -> None:
        unwritten = self._unwritten.pop(record, {})
        replaced = record.compiler == "hotblocks" or any("kernels" in kind for kind, _ in unwritten)
        for (kind, text), fields in unwritten.items():
            header = as_comment(f"{TEXTS[kind]} {record.name} ({record.id}).")
            if replaced and kind.endswith("graph"):
                header += as_comment(_REPLACED.get(kind, _REPLACED["forward_graph"]))
            if kind.startswith("cpp"):
                name, header = f"{stem}.{kind.removeprefix('cpp_')}.cpp", re.sub(r"(?m)^#", "//", header)
            else:
                name, header = f"{stem}.{kind}.py", header + "import torch\n\n\n" * kind.endswith("graph")
            file = self._folder.write(name, header + text)
            record.dumps.append(Dump(kind.removeprefix("cpp_"), file.name, header + text))
            if kind in ("kernels", "backward_kernels"):
                with self._recording.section("breakpoints"):
                    if module := _torch.kernel_module(fields):
                        breakpoints.point_kernels_at(module, file, header.count("\n"))

    def graphs_of(self, record: Compile) -> dict[Path, str]:
        return {self._folder.path / dump.file: dump.text for dump in record.dumps if dump.kind.endswith("graph")}

    def offer_detour(self, record: Compile, detour: Callable[[Path], Callable[[], None]]) -> None:
        """Let `depyf.debug` run the captured graph's dump. If that has a breakpoint already, run it from now on."""
        for file in (self._folder.path / dump.file for dump in record.dumps if dump.kind == "captured_graph"):
            self._recording.detours.append(lambda file=file: detour(file))  # type: ignore[misc]
            if breakpoints.has_breakpoint(file):  # set in the last run's dump, before this one began
                self._undo.callback(detour(file))

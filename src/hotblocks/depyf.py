"""depyf's three functions, for `from hotblocks import depyf`. They patch nothing in torch."""

from __future__ import annotations

import atexit
import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType
from typing import Any

from hotblocks.diagnose import inspecting
from hotblocks.diagnose.bytecode import render
from hotblocks.errors import HotblocksError

__all__ = ["debug", "decompile", "prepare_debug"]

_prepared: list[inspecting.Inspection] = []
# These hold the program's globals. Freed after torch's modules, its compiled functions would print errors at exit.
atexit.register(_prepared.clear)


@contextmanager
def prepare_debug(
    dump_src_dir: str | os.PathLike[str], clean_wild_fx_code: bool = True, log_bytecode: bool = False
) -> Iterator[None]:
    """Record what is compiled in the block, and write what `hotblocks.inspect` writes. Put it round the first run."""
    if log_bytecode:
        raise HotblocksError("log_bytecode is not supported. Set TORCH_LOGS=bytecode, or read __transformed_code_*.py.")
    if not clean_wild_fx_code:
        raise HotblocksError("clean_wild_fx_code=False is not supported: only the program's own graphs are written.")
    with inspecting.inspect(dump_src_dir) as inspection:
        _prepared[:] = [*(old for old in _prepared if old.page != inspection.page), inspection]
        yield


@contextmanager
def debug() -> Iterator[None]:
    """Stop in the debugger, to set breakpoints in the dumped graphs and kernels. Calls in the block then hit them."""
    if not _prepared:
        raise HotblocksError("There are no dumps to debug. First run the code inside `with depyf.prepare_debug(dir):`.")
    with ExitStack() as undo:
        for inspection in _prepared:
            for detour in inspection._recording.detours:
                undo.callback(detour())
        print(f"Set breakpoints in {_prepared[-1].page.parent / '__compiled_fn_*.py'}, then continue.", file=sys.stderr)
        breakpoint()
        yield


def decompile(code: Any) -> str:
    """The source of a function, module or code object, from its bytecode. Failing that, a marked disassembly."""
    function = getattr(code, "forward", code)
    function = inspect.unwrap(function) if callable(function) else function
    found = function if isinstance(function, CodeType) else getattr(function, "__code__", None)
    if not isinstance(found, CodeType):
        raise HotblocksError(f"A {type(code).__name__} has no bytecode. Pass a Python function or a code object.")
    return render(found).text

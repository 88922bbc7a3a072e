"""Run any diffusers pipeline compiled."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hotblocks.errors import HotblocksError, HotblocksWarning

if TYPE_CHECKING:
    from hotblocks.api import load, optimize, report, restore
    from hotblocks.runtime.report import Report

__all__ = ["HotblocksError", "HotblocksWarning", "Report", "load", "optimize", "report", "restore"]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `hotblocks --help` should not pay.
    if name in __all__:
        return getattr(import_module("hotblocks.api"), name)
    raise AttributeError(f"module 'hotblocks' has no attribute {name!r}")

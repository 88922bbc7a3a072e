"""Where a class, function or module comes from: an installed library, or somewhere that nothing vouches for."""

from __future__ import annotations

import base64
import csv
import functools
import hashlib
import os
import sys
import types
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

from hotblocks.compiler.software import library_version

# The libraries that models are written in. Their code is read, and `make models` is the evidence that it is pure.
MODEL_LIBRARIES = {"torch", "diffusers", "transformers", "peft", "hotblocks"}
# Those that the model libraries call. Their names and versions stand for their code.
_TOOLS = frozenset({*sys.stdlib_module_names, "numpy", "triton", "einops", "kernels"}) - {"__main__"}
_STANDARD_FOLDER = os.path.dirname(os.__file__) + os.sep


def package_of(definition: Any) -> str | None:
    """The top-level package that wrote a class, function or module, or None if that cannot be shown.

    A Python function is judged by the file that its code came from, since a wrapper copies the name of what it wraps.
    """
    if isinstance(definition, types.FunctionType):
        return _package_holding(definition.__globals__.get("__name__"), definition.__code__.co_filename)
    if isinstance(definition, types.ModuleType):
        return _package_holding(definition.__name__, vars(definition).get("__file__"))
    owner = getattr(definition, "__objclass__", definition)  # of a method that is written in C
    name = getattr(owner, "__module__", None) or "builtins"
    module = sys.modules.get(name)
    return _package_holding(name, None if module is None else vars(module).get("__file__"))


def is_library(package: str | None) -> bool:
    return package in MODEL_LIBRARIES or package in _TOOLS


@functools.lru_cache(maxsize=4096)
def _package_holding(module_name: Any, file: str | None) -> str | None:
    package = str(module_name).partition(".")[0]
    if package == "__main__" or package not in sys.modules:
        return None
    home = vars(sys.modules[package]).get("__file__") or ""
    if package in sys.stdlib_module_names:  # A user's own `code.py` or `test.py` takes such a name too.
        is_compiled = file is None or file.endswith((".so", ".pyd"))
        return package if is_compiled or str(file).startswith(("<frozen ", _STANDARD_FOLDER)) else None
    # Modules that are written in C have no file, or a bare name for one.
    folders = tuple(folder + os.sep for folder in vars(sys.modules[package]).get("__path__", ()))
    is_inside = home and (file in (None, home, "_ops.py") or str(file).startswith(folders))
    return package if is_inside else None


@functools.cache
def imported_version(module_name: str, package: str | None) -> str | None:
    """The version of an optional package, such as an attention kernel, if this library module imports it itself."""
    loader = getattr(sys.modules.get(module_name), "__loader__", None)
    code = loader.get_code(module_name) if hasattr(loader, "get_code") else None  # type: ignore[union-attr]
    if package is None or code is None or package not in {name.partition(".")[0] for name in code.co_names}:
        return None
    return str(getattr(sys.modules[package], "__version__", None) or library_version(package))


def why_not_as_installed(files: Iterable[tuple[str, str]]) -> str | None:
    """Which of these files, each given with its package, differs from what the installer recorded."""
    for package, file in sorted(files):
        if package in ("torch", "diffusers", "transformers", "peft") and not _is_as_installed(package, file):
            return f"{Path(file).name} is not as {package}'s installer left it"
    return None


@functools.cache
def _is_as_installed(package: str, file: str) -> bool:
    try:
        digest = hashlib.sha256(Path(file).read_bytes()).digest()
    except OSError:
        return False
    return f"sha256={base64.urlsafe_b64encode(digest).decode().rstrip('=')}" in _recorded_hashes(package)


@functools.cache
def _recorded_hashes(package: str) -> frozenset[str]:
    """The hashes of a package's files, as its installer recorded them. An editable install records no sources."""
    try:
        record = metadata.distribution(package).read_text("RECORD") or ""
    except metadata.PackageNotFoundError:
        return frozenset()
    return frozenset(row[1] for row in csv.reader(record.splitlines()) if len(row) > 1)

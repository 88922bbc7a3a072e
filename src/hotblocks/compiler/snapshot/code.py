"""A fingerprint of the library code that a block can run, and whether all of that code is the libraries' own.

It follows names through the bytecode of torch's layers, diffusers, transformers, peft and hotblocks. It stops at
anybody else's code, which is *foreign*: what that reads and writes is for Dynamo to find out.
"""

from __future__ import annotations

import dis
import functools
import sys
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from hotblocks.compiler.snapshot.provenance import MODEL_LIBRARIES, imported_version, is_library, package_of
from hotblocks.compiler.snapshot.values import Fingerprinter, digest, is_worth_reading, nested_code, qualified_name
from hotblocks.compiler.snapshot.watch import Watch

# Methods that Python or torch calls without their name appearing in a model's code.
_IMPLICIT = {"forward", "backward", "__call__", "__getattr__", "__getitem__", "__iter__", "__len__", "__contains__"}
_IMPLICIT |= {"_call_impl", "_wrapped_call_impl"}
# Special methods that a forward pass has no use for. Debugging aids replace them.
_IDLE = {"__repr__", "__deepcopy__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__dir__"}
_IMPORT = dis.opmap["IMPORT_NAME"]


@dataclass(frozen=True)
class Code:
    """The fingerprint of all the code that some classes and functions can reach."""

    digest: str
    names: frozenset[str]  # every attribute that library code could read by name
    files: frozenset[tuple[str, str]]  # those that were read, each with its package
    foreign: str | None  # the first thing found that is not a library's own
    watch: Watch


@functools.lru_cache(maxsize=256)
def _latest(definitions: frozenset[Any], names: frozenset[str]) -> list[Code]:
    return []


def read_code(definitions: frozenset[Any], names: frozenset[str] = frozenset()) -> Code:
    """The code reachable from these classes, functions and method names. It is read again only once it has changed."""
    latest = _latest(definitions, names)
    if not latest or latest[0].watch.changed():
        latest[:] = [_Reader(names).read(definitions)]
    return latest[0]


class _Reader:
    """Builds a `Code`, by following names from function to function until no new one turns up."""

    def __init__(self, names: frozenset[str]) -> None:
        self.watch = Watch()
        self.fingerprinter = Fingerprinter(self.watch, in_library=True)
        self.names = {*_IMPLICIT, *names}
        self.facts: set[str] = set()
        self.files: set[tuple[str, str]] = set()
        self.foreign: list[str] = []
        self.classes: dict[type, None] = dict.fromkeys((Tensor, nn.Parameter))
        self.visited: set[Any] = set()

    def read(self, definitions: frozenset[Any]) -> Code:
        for definition in sorted(definitions, key=qualified_name):
            self.facts.add(self.fingerprinter.spell(definition))
        self.foreign += self.fingerprinter.foreign
        # A method brings in names, and a name brings in methods of any class met so far. The order is fixed, since
        # the text of two closures that enclose each other depends on it.
        count = -1
        while count != len(self.visited):
            count = len(self.visited)
            for definition in list(self.fingerprinter.definitions):
                if not self._is_new(definition):
                    continue
                if isinstance(definition, type):
                    self.classes.update(dict.fromkeys(filter(_can_be_part_of_a_model, definition.__mro__)))
                elif is_worth_reading(definition):
                    self._read_function(definition)
            for owner in list(self.classes):
                self._read_class(owner)
        foreign = next(iter(self.foreign + self.fingerprinter.foreign), None)
        return Code(digest(sorted(self.facts)), frozenset(self.names), frozenset(self.files), foreign, self.watch)

    def _is_new(self, item: Any) -> bool:
        new = item not in self.visited
        self.visited.add(item)
        return new

    def _read_class(self, owner: type) -> None:
        members, is_own = vars(owner), package_of(owner) in MODEL_LIBRARIES
        if self._is_new((owner,)):
            self.watch.add_members(members.keys())  # a method added later hides an inherited one
            for name, member in list(members.items()):
                if not is_own and isinstance(_function_in(member), types.FunctionType):
                    self._read_member(owner, name)  # Dynamo's guards overlook some methods that are replaced.
                elif is_own and name.startswith("__") and name not in _IDLE and callable(member):
                    self._check_special_method(owner, name)
        for name in sorted(self.names & members.keys()) if is_own else ():
            if not name.startswith("__") or name in _IMPLICIT:
                self._read_member(owner, name)

    def _read_member(self, owner: type, name: str) -> None:
        if self._is_new((owner, name)):
            self.watch.add_entry(vars(owner), name)
            self._read_binding(owner.__module__, f"{owner.__name__}.{name}", _function_in(vars(owner)[name]))

    def _check_special_method(self, owner: type, name: str) -> None:
        """Checks that a special method is unpatched. It is not followed: an `__init__` names every kind of layer."""
        self.watch.add_entry(vars(owner), name)
        member = _function_in(vars(owner)[name])
        is_generated = "__dataclass_fields__" in vars(owner) and "<string>" in repr(getattr(member, "__code__", ""))
        package = _origin(member)
        if not is_generated and not is_library(package) and not imported_version(owner.__module__, package):
            self.foreign.append(f"a patch of {owner.__name__}.{name}")
            self.facts.add(f"{qualified_name(owner)}.{name}@{id(member)}")
        elif name != "__init__":  # which Dynamo wraps
            self.facts.add(f"{qualified_name(owner)}.{name}={getattr(member, '__name__', '')}")

    def _read_function(self, function: types.FunctionType) -> None:
        table = function.__globals__
        self.files.add((table["__name__"].partition(".")[0], function.__code__.co_filename))
        self.facts.add(self.fingerprinter.spell(function))
        for code in nested_code(function.__code__):
            self.names.update(code.co_names, (text for text in code.co_consts if isinstance(text, str)))
            self._read_globals(table, code.co_names, set())
            for module in _imported_inside(code, table):
                self._check_imports(module, code.co_names)

    def _read_globals(self, table: Mapping[str, Any], names: tuple[str, ...], entered: set[int]) -> None:
        entered.add(id(table))
        home = table["__name__"]
        holds_settings = (package := home.partition(".")[0]) in MODEL_LIBRARIES and package != "torch"
        for name in names:
            if name not in table or name.startswith("__"):
                continue
            value = table[name]
            if isinstance(value, types.ModuleType) and is_library(package_of(value)):
                if self._is_new((id(table), name)):
                    self.watch.add_entry(table, name)
                    self.facts.update([f"{home}.{name}={value.__name__}"] * holds_settings)
                if id(vars(value)) not in entered:
                    self._read_globals(vars(value), names, entered)
            elif (holds_settings or _is_or_holds_code(value)) and self._is_new((id(table), name)):
                self.watch.add_entry(table, name)
                self._read_binding(home, f"{home}.{name}", value)

    def _read_binding(self, home: str, label: str, value: Any) -> None:
        """Reads one global or class member of the module `home`."""
        package = _origin(value)
        is_from_outside = not is_library(package) and is_library(home.partition(".")[0])
        if is_from_outside and (version := imported_version(home, package)):
            self.facts.add(f"{label}={package} {version} {getattr(value, '__name__', '')}")
            return
        count = len(self.fingerprinter.foreign)
        text = self.fingerprinter.spell(value)
        if len(self.fingerprinter.foreign) > count:
            self.foreign.append(f"{self.fingerprinter.foreign[count]}, as {label}")
        # torch wraps some of its own functions once Dynamo is in use, which must not change the fingerprint.
        is_in_place = package in ("torch", "numpy") and label.endswith(f".{getattr(value, '__name__', '')}")
        if not is_in_place or len(self.fingerprinter.foreign) > count:
            self.facts.add(f"{label}={text}")

    def _check_imports(self, module: types.ModuleType, names: tuple[str, ...]) -> None:
        """Checks that what a function imports as it runs is unpatched.

        A library's own function adds no fact, since another process may not have imported it yet.
        """
        for name in names:
            if isinstance(value := vars(module).get(name), types.FunctionType) and self._is_new((module, name)):
                self.watch.add_entry(vars(module), name)
                if not is_library(package := package_of(value)) and not imported_version(module.__name__, package):
                    self.foreign.append(f"a patch of {module.__name__}.{name}")
                    self.facts.add(f"{module.__name__}.{name}@{id(value)}")


def _origin(value: Any) -> str | None:
    """The package that wrote a definition, or the class of any other value."""
    is_definition = isinstance(value, type | types.ModuleType | types.FunctionType | types.BuiltinFunctionType)
    return package_of(value if is_definition else type(value))


def _is_or_holds_code(value: Any) -> bool:
    """Whether a global of torch or Python matters. The rest are constants, or in `environment.settings`."""
    is_namespace = isinstance(value, types.ModuleType | types.SimpleNamespace)
    return callable(value) or is_namespace or not is_library(package_of(type(value)))


def _function_in(member: Any) -> Any:
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    if isinstance(member, property):
        return member.fget
    return member.func if isinstance(member, functools.cached_property) else member


def _can_be_part_of_a_model(owner: type) -> bool:
    package = package_of(owner)
    if package == "torch":
        return issubclass(owner, nn.Module)
    return package in MODEL_LIBRARIES or not is_library(package)


def _imported_inside(code: types.CodeType, table: Mapping[str, Any]) -> Iterator[types.ModuleType]:
    if _IMPORT not in code.co_code[::2]:
        return
    parts = str(table.get("__package__")).split(".")
    # Any name may be the module's, at any level. Decoding the instructions to tell would slow a warm start.
    for name in (".".join([*parts[:depth], name]) for depth in range(len(parts) + 1) for name in code.co_names):
        if (module := sys.modules.get(name)) and package_of(module) in MODEL_LIBRARIES:
            yield module

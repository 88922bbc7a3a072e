"""The text of an ordinary function, if its file still compiles to the same code."""

from __future__ import annotations

import ast
import functools
import linecache
import re
import types
import warnings
from collections.abc import Iterator

from hotblocks.diagnose.bytecode.scope import DYNAMO_GLOBALS, all_names


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from nested_code(constant)


def own_source(code: types.CodeType, name: str) -> str | None:
    """The function's text from its file, renamed to `name`. None if the file does not compile to this code."""
    # Dynamo's code names the user's file too, and compiling a large file takes longer than all the rest.
    if "__is_tracing_resume_prologue" in code.co_varnames or any(n.startswith(DYNAMO_GLOBALS) for n in code.co_names):
        return None
    lines = linecache.getlines(code.co_filename)
    definitions, compiled = _read("".join(lines))
    definition = definitions.get((code.co_firstlineno, code.co_name))
    if definition is None or code not in compiled:
        return None
    if any(re.fullmatch(r"_[^_]\w*?__\w*[^_]_?", used) and used not in "".join(lines) for used in all_names(code)):
        return None  # a private name, which means something else outside its class
    strings = [node for node in ast.walk(definition) if isinstance(node, ast.Constant | ast.JoinedStr)]
    docstring = getattr(definition.body[0], "value", None) if ast.get_docstring(definition) else None
    verbatim = {n for node in strings if node is not docstring for n in range(node.lineno, node.end_lineno or 0)}
    old, new = lines[definition.lineno - 1][: definition.col_offset], "    " if code.co_freevars else ""
    text = "".join(
        lines[n] if n in verbatim or not lines[n].strip() else new + lines[n].removeprefix(old)
        for n in range(definition.lineno - 1, definition.end_lineno or 0)
    )
    text = re.sub(r"def\s+\w+", f"def {name}", text.rstrip(), count=1)
    return f"def make_{name}({', '.join(code.co_freevars)}):\n{text}\n    return {name}" if code.co_freevars else text


@functools.lru_cache(maxsize=8)
def _read(text: str) -> tuple[dict[tuple[int, str], ast.FunctionDef | ast.AsyncFunctionDef], list[types.CodeType]]:
    try:
        tree, module = ast.parse(text), compile_quietly(text)
    except (SyntaxError, ValueError):
        return {}, []
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
    starts = {(min([node.lineno, *(d.lineno for d in node.decorator_list)]), node.name): node for node in functions}
    return starts, list(nested_code(module))


def compile_quietly(text: str) -> types.CodeType:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # such as `is` with a literal: the user has seen them once already
        return compile(text, "<rendering>", "exec", dont_inherit=True)

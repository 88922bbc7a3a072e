"""Turns the instructions that do not jump into statements. Each result gets a temporary, so order is kept exactly."""

from __future__ import annotations

import ast
from typing import Any

from hotblocks.diagnose.bytecode.instructions import PYTHON, Unsupported
from hotblocks.diagnose.bytecode.nodes import assign, attribute, call, is_identifier, literal, load, pure, store
from hotblocks.diagnose.bytecode.scope import DYNAMO_GLOBALS
from hotblocks.diagnose.bytecode.state import (
    NULL,
    STORED,
    ClosureCell,
    Const,
    Fixed,
    Local,
    Marker,
    Path,
    Spread,
    Value,
)
from hotblocks.diagnose.bytecode.values import Values

_UNARY = {"NOT": ast.Not, "NEGATIVE": ast.USub, "POSITIVE": ast.UAdd, "INVERT": ast.Invert}


class Machine(Values):
    """Runs instructions on a path's symbolic stack, and appends the statements that they stand for."""

    def step(self, path: Path) -> None:
        op = self.ops[path.at]
        result = self._execute(path, op.name, op.arg)
        if isinstance(result, ast.stmt):
            path.body.append(result)
        elif result is not None:
            path.stack.append(self.keep(path, result) if isinstance(result, ast.expr) else result)
        path.at += 1

    def _execute(self, path: Path, name: str, arg: Any) -> Any:
        """A statement to run, an expression or value to push, or None."""
        stack = path.stack
        match name:
            case "LABEL":
                return None
            case "MAKE_CELL" if all(op.name == name for op in self.ops[: path.at]):
                return None
            case "PUSH_NULL":
                return NULL
            case "LOAD_CONST":
                return Const(arg)
            case "LOAD_ASSERTION_ERROR":
                return Fixed("builtins:AssertionError")
            case "COPY":
                return stack[-arg]
            case "SWAP":
                stack[-1], stack[-arg] = stack[-arg], stack[-1]
            case "POP_TOP":
                value = stack.pop()
                if (made := path.just_made(value)) and not path.holds(value):
                    path.body[-1] = ast.Expr(made)
            case "UNARY":
                return ast.UnaryOp(_UNARY[arg](), *self.take(path, 1))
            case "BINARY_OP":
                left, right = self.take(path, 2)
                node: Any = ast.parse(f"a {arg.rstrip('=')} b", mode="eval").body
                vars(node).update(left=left, right=right, in_place=arg.endswith("="))
                return node
            case "COMPARE_OP":
                node = ast.parse(f"a {arg} b", mode="eval").body
                node.left, *node.comparators = self.take(path, 2)
                return node
            case "CHECK_EXC_MATCH":
                return call("builtins:isinstance", self.expression(path, stack[-2]), *self.take(path, 1))
            case "GET_ITER":
                return call("builtins:iter", *self.take(path, 1))
            case "YIELD_VALUE":
                return ast.Yield(*self.take(path, 1))
            case "LOAD_SUPER_ATTR":
                function, *args = self.take(path, 3)
                return attribute(ast.Call(function, args, []), arg)
            case "LOAD_ATTR" | "STORE_ATTR" | "DELETE_ATTR":
                return self._access(path, name, attribute(self.take(path, 1)[0], arg))
            case "BINARY_SUBSCR" | "STORE_SUBSCR" | "DELETE_SUBSCR":
                return self._subscript(path, name)
            case "FORMAT_VALUE":
                spec = _joined(self.take(path, 1)) if arg & 4 else None
                field = ast.FormattedValue(self.take(path, 1)[0], (-1, *b"sra")[arg & 3], spec)
                return pure(ast.JoinedStr([field]))
            case "BUILD_STRING":
                return _joined(self.take(path, arg))
            case "CALL" | "CALL_KW" | "CALL_FUNCTION_EX":
                return self._call(path, name, arg)
            case "MAKE_FUNCTION":
                return self._make_function(path, arg)
            case "IMPORT_NAME" | "IMPORT_FROM":
                return self._import(path, name, arg)
            case _ if name.endswith(("_FAST", "_DEREF", "_GLOBAL", "_AND_CLEAR")):
                return self._variable(path, name, arg)
            case _:
                return self._collection(path, name, arg)

    def _variable(self, path: Path, name: str, arg: str) -> Any:
        action, _, kind = name.partition("_")
        if action == "STORE" and (path.stack[-1] is STORED or arg == "__is_tracing_resume_prologue"):
            path.stack.pop()
            return None
        if kind == "GLOBAL":
            if arg.startswith(DYNAMO_GLOBALS) and action == "LOAD" and self.scope.can_name_global(arg):
                return Fixed(arg)
            return self._access(path, name, self.scope.global_place(arg, written=action != "LOAD"))
        if kind == "DEREF":
            return self._access(path, name, load(arg))
        if kind == "FAST_AND_CLEAR":
            hidden = Marker("a variable that a comprehension hides", path.renamed.get(arg, arg))
            path.renamed = {**path.renamed, arg: self.scope.fresh(arg)}
            return hidden
        if kind != "FAST":
            raise Unsupported(f"it uses the instruction {name}")
        if action == "STORE" and isinstance(top := path.stack[-1], Marker) and isinstance(top.detail, str):
            path.renamed = {k: v for k, v in {**path.renamed, arg: top.detail}.items() if k != v}
            path.stack.pop()
            return None
        if arg in self.scope.cells and arg not in path.renamed:
            if action != "LOAD":
                raise Unsupported(f"it replaces the cell of {arg}")
            return ClosureCell(arg)
        local = Local(path.renamed.get(arg) or self.scope.local(arg))
        if action == "LOAD":
            return local if local.name in path.bound else load(local.name)
        if action == "STORE" and path.stack[-1] is not NULL:
            value = path.stack.pop()
            expression, is_new = self.expression(path, value), path.just_made(value)
            self._before_change(path, local)
            path.bound |= {local.name}
            if is_new:
                path.substitute(value, local)
            return assign(store(local.name), expression)
        self._before_change(path, local)
        if action == "STORE":  # of NULL, which unbinds a variable whether or not it was bound
            path.stack.pop()
            path.body.append(assign(store(local.name), literal(None)))
        path.bound -= {local.name}
        return ast.Delete([ast.Name(local.name, ast.Del())])

    def _before_change(self, path: Path, local: Local) -> None:
        if path.holds(local):
            path.substitute(local, self.keep(path, self.expression(path, local)))

    def _call(self, path: Path, name: str, arg: int) -> ast.Call:
        named: list[Value] = []  # keys and values in turn
        if name == "CALL_FUNCTION_EX":
            mapping, sequence = path.stack.pop() if arg & 1 else None, path.stack.pop()
            values = path.pop(1 if PYTHON == (3, 10) else 2)
            known = path.items(sequence, list, tuple, spreads=True)
            values += [Spread(self.keep(path, self.expression(path, sequence)))] if known is None else known
            if mapping and (known := path.items(mapping, dict, spreads=True)) is not None:
                named = known
            elif mapping:
                named = [Spread(copy := self.keep(path, self.expression(path, mapping))), copy]
        else:
            keys = path.items(path.stack.pop(), tuple) or [] if name == "CALL_KW" else []
            named = [item for pair in zip(keys, path.pop(len(keys)), strict=True) for item in pair]
            values = path.pop(arg - len(keys))
        function, *args = (self.expression(path, value) for value in values if value is not NULL)
        keywords = []
        for key, value in zip(named[::2], named[1::2], strict=True):
            if isinstance(key, Const) and is_identifier(key.value):
                keywords.append(ast.keyword(key.value, self.expression(path, value)))
            else:
                one = self.expression(path, value) if isinstance(key, Spread) else self._build(path, dict, [key, value])
                keywords.append(ast.keyword(None, one))
        return ast.Call(function, args, keywords)

    def _bind(self, path: Path, wanted: str) -> tuple[str, Value]:
        """A name for `def` or `import` to bind, and what to push. It is `wanted` where that is stored next."""
        following = self.ops[path.at + 1]
        if following.name in ("STORE_FAST", "STORE_DEREF") and following.arg == wanted and not path.renamed:
            self._before_change(path, Local(wanted))
            path.bound |= {wanted}
            return wanted, STORED
        name = self.scope.fresh(wanted)
        return name, Fixed(name)

    def _import(self, path: Path, name: str, arg: str) -> Any:
        origin = None
        if name == "IMPORT_NAME":
            level, names = (vars(constant)["value"] for constant in path.pop(2))
            if names:
                return Marker("a module that names are taken from", (arg, level))
            if level or "." in arg:
                rest = map(literal, (None, names, level))
                return call("builtins:__import__", literal(arg), call("builtins:globals"), *rest)
        elif isinstance(module := path.stack[-1], Marker):
            origin = module.detail
        else:
            return attribute(self.expression(path, module), arg)
        bound, value = self._bind(path, arg)
        aliases = [ast.alias(arg, None if bound == arg else bound)]
        path.body.append(ast.ImportFrom(origin[0], aliases, origin[1]) if origin else ast.Import(aliases))
        return value

    def _make_function(self, path: Path, flags: int) -> Value:
        top = path.stack.pop()
        parts = [path.items(path.stack.pop(), tuple, dict) if flags & bit else [] for bit in (8, 4, 2, 1)]
        cells, annotations, keyword_defaults, defaults = parts
        if not isinstance(top, Const) or annotations is None or keyword_defaults is None or defaults is None:
            raise Unsupported("it makes a function from parts that are not known")
        if cells != [ClosureCell(name) for name in top.value.co_freevars]:
            raise Unsupported("it makes a function from another function's cells")

        def by_name(items: list[Any]) -> dict[str, ast.expr]:
            return {key.value: self.expression(path, v) for key, v in zip(items[::2], items[1::2], strict=True)}

        hints, values = by_name(annotations), by_name(keyword_defaults)
        positional = [self.expression(path, value) for value in defaults]
        name, value = self._bind(path, top.value.co_name)
        definition = self.define(top.value, name)
        definition.args.defaults, definition.returns = positional, hints.get("return")
        definition.args.kw_defaults = [values.get(parameter.arg) for parameter in definition.args.kwonlyargs]
        for parameter in ast.iter_child_nodes(definition.args):
            if isinstance(parameter, ast.arg):
                parameter.annotation = hints.get(parameter.arg)
        path.body.append(definition)
        if name != top.value.co_name and is_identifier(top.value.co_name):
            path.body.append(assign(attribute(load(name), "__name__"), literal(top.value.co_name)))
        return value


def _joined(strings: list[ast.expr]) -> ast.JoinedStr:
    pieces = [part if isinstance(part, ast.Constant) else pure(ast.FormattedValue(part, -1, None)) for part in strings]
    return pure(ast.JoinedStr(list(pieces)))

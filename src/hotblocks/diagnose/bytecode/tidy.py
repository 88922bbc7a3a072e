"""Makes the statements read as a person would write them. No rule changes what runs, or in which order."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterator
from typing import Any

from hotblocks.diagnose.bytecode.nodes import assign, call, is_pure, is_temporary, load, negate, pure

_JUMPS = (ast.Return, ast.Break, ast.Continue)
_OPERATOR_NAMES = {
    "Mult": "mul",
    "Div": "truediv",
    "MatMult": "matmul",
    "BitAnd": "and",
    "BitOr": "or",
    "BitXor": "xor",
}


def tidy(body: list[ast.stmt]) -> list[ast.stmt]:
    module = ast.Module(body, [])
    module.body = _Tidier(module).block(body, ast.Return)
    return _Spelling().visit(module).body


class _Tidier:
    """Inlines temporaries, and restores `and`, `or`, `except` clauses and the like."""

    def __init__(self, tree: ast.AST) -> None:
        self.reads: Counter[str] = Counter()
        self.writes: Counter[str] = Counter()
        for node in ast.walk(tree):
            if isinstance(node, ast.Name) and is_temporary(node):
                (self.reads if isinstance(node.ctx, ast.Load) else self.writes)[node.id] += 1

    def _is_single(self, name: str) -> bool:
        return self.reads[name] == 1 and self.writes[name] <= 1

    def block(self, body: list[ast.stmt], implied: type | None = None) -> list[ast.stmt]:
        """`implied` is the jump that happens anyway at the end of this block."""
        match body[-1:]:
            case [ast.Continue() | ast.Return(ast.Constant(None)) as last] if type(last) is implied:
                body = body[:-1]
        done: list[ast.stmt] = []
        for statement in body:
            for node in self._statement(statement, implied if statement is body[-1] else None):
                while done and self._inline(done[-1], node):
                    done.pop()
                for part in _simplify(node):
                    if not (done and isinstance(done[-1], ast.Assign) and self._absorb(done[-1].targets, part)):
                        done.append(part)
        return _restore_finally(done)

    def _statement(self, node: ast.stmt, implied: type | None) -> list[ast.stmt]:
        match node:
            case ast.Assign([ast.Name(name) as target], value) if is_temporary(target) and not self.reads[name]:
                return [] if all(map(is_pure, ast.walk(value))) else [ast.Expr(value)]
            case ast.If():
                node.body, node.orelse = self.block(node.body, implied), self.block(node.orelse, implied)
                return [self._choice(node)]
            case ast.While():
                node.body = self.block(node.body, ast.Continue)
            case ast.For():
                node.body, node.orelse = self.block(node.body, ast.Continue), self.block(node.orelse)
                targets = [node.target]
                if node.body and self._absorb(targets, node.body[0]):
                    node.target, node.body = targets[0], node.body[1:]
            case ast.With([ast.withitem(_, ast.Name(name) as target) as item]):
                node.body, targets = self.block(node.body, implied), [target]
                if node.body and self._absorb(targets, node.body[0]):
                    node.body = node.body[1:]
                item.optional_vars = targets[0] if self.reads[name] else None
            case ast.Try(handlers=[ast.ExceptHandler(name=str(name), body=handling)]):
                node.body = self.block(node.body, implied)
                node.handlers = self._clauses(name, self.block(handling, implied))
        return [node]

    def _choice(self, node: ast.If) -> ast.stmt:
        """`a if test else b`, `a or b` and `a and b`, from two arms that only set one temporary."""
        match node.body, node.orelse:
            case [ast.Assign([ast.Name(name) as target], yes)], [ast.Assign([other], no)] if is_temporary(
                target
            ) and _same(target, other):
                self.writes[name] -= 1
                test = node.test
                if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
                    test, yes, no = test.operand, no, yes
                if isinstance(test, ast.Name) and is_pure(test) and (_same(test, yes) or _same(test, no)):
                    self.reads[test.id] -= 1
                    return assign(target, _either(test, no) if _same(test, yes) else _both(test, yes))
                return assign(target, ast.IfExp(test, yes, no))
        return node

    def _inline(self, previous: ast.stmt, node: ast.stmt) -> bool:
        """Move `temporary = value` into its one use, if nothing with an effect runs in between."""
        match previous:
            case ast.Assign([ast.Name(name) as target], value) if is_temporary(target) and self._is_single(name):
                for parent, step in _steps(node):
                    if isinstance(step, ast.Name) and step.id == name:
                        _replace(parent, step, value)
                        return True
                    if not is_pure(step):
                        break
        return False

    def _absorb(self, targets: list[ast.expr], node: ast.stmt) -> bool:
        """Let an unpacking, `for` or `with` bind the user's variable at once, where `node` only passes it on."""
        holder = ast.Tuple(targets, ast.Store())
        match node:
            case ast.Assign([ast.Name() | ast.Tuple() as target], ast.Name(name)) if self._is_single(name):
                later = False
                for parent, step in _steps(holder):
                    later = later or (isinstance(step, ast.Name) and is_temporary(step) and step.id != name)
                    if isinstance(step, ast.Name) and step.id == name and not later:
                        _replace(parent, step, target)
                        return True
        return False

    def _clauses(self, caught: str, body: list[ast.stmt]) -> list[ast.ExceptHandler]:
        """Split one handler of everything into `except Kind:` clauses."""
        clause = ast.ExceptHandler(None, None, body)
        others: list[ast.ExceptHandler] = []
        match body:
            case [ast.If(ast.UnaryOp(ast.Not(), ast.Call(ast.Name("builtins:isinstance"), [_, kind])), unmatched, [])]:
                clause.type, clause.body = kind, []
                others = [] if _same(unmatched, [ast.Raise()]) else self._clauses(caught, unmatched)
            case [ast.If(ast.Call(ast.Name("builtins:isinstance"), [_, kind]), matched, unmatched), *rest] if (
                not rest or (not unmatched and _ends(matched))
            ):
                clause.type, clause.body, rest = kind, matched, unmatched + rest
                others = [] if _same(rest, [ast.Raise()]) else self._clauses(caught, rest)
        if _mentions(clause, caught):
            clause.name, clause.type = caught, clause.type or load("builtins:BaseException")
            match clause.body:
                case [ast.Assign([ast.Name(name)], ast.Name(source)), ast.Try(inner, [], [], cleanup), *rest] if (
                    source == caught
                    and [ast.unparse(line) for line in cleanup] == [f"{name} = None", f"del {name}"]
                    and not any(_mentions(line, caught) for line in inner + rest)
                    and not any(_mentions(line, name) for line in rest)
                ):
                    clause.name, clause.body = name, inner + rest
        return [clause, *others]


def _steps(node: Any) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Each node below `node` with its parent, in the order in which they are sure to run first."""
    children: list[Any]
    match node:
        case ast.Assign():
            children = [node.value, *node.targets]
        case ast.If() | ast.IfExp():
            children = [node.test]
        case ast.BoolOp():
            children = node.values[:1]
        case ast.For():
            children = [node.iter]
        case ast.With():
            children = node.items
        case ast.Dict():
            children = [part for pair in zip(node.keys, node.values, strict=True) for part in pair if part]
        case ast.While() | ast.Try() | ast.FunctionDef() | ast.Lambda():
            children = []
        case _:
            children = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr | ast.keyword)]
    for child in children:
        yield from _steps(child)
        yield node, child


def _replace(parent: ast.AST, old: ast.AST, new: ast.AST) -> None:
    for field, value in ast.iter_fields(parent):
        if value is old:
            setattr(parent, field, new)
        elif isinstance(value, list) and old in value:
            value[value.index(old)] = new


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, list):
        return len(one) == len(other) and all(map(_same, one, other))
    return type(one) is type(other) and ast.dump(one) == ast.dump(other) and _in_place(one) == _in_place(other)


def _in_place(tree: ast.AST) -> list[bool]:
    return [bool(getattr(node, "in_place", False)) for node in ast.walk(tree)]


def _mentions(tree: ast.AST, name: str) -> bool:
    return any(isinstance(node, ast.Name) and node.id == name for node in ast.walk(tree))


def _ends(body: list[ast.stmt]) -> bool:
    return bool(body) and isinstance(body[-1], (*_JUMPS, ast.Raise))


def _chain(op: ast.boolop, *tests: ast.expr) -> ast.expr:
    runs = [test.values if isinstance(test, ast.BoolOp) and type(test.op) is type(op) else [test] for test in tests]
    return ast.BoolOp(op, [test for run in runs for test in run])


def _both(*tests: ast.expr) -> ast.expr:
    return _chain(ast.And(), *tests)


def _either(*tests: ast.expr) -> ast.expr:
    return _chain(ast.Or(), *tests)


def _truth(node: ast.expr) -> ast.expr:
    """A condition without the flags that `and` and `or` left in it."""
    match node:
        case ast.UnaryOp(ast.Not(), operand):
            return negate(_truth(operand))
        case ast.IfExp(test, ast.Constant(bool(yes)), ast.Constant(bool(no))) if yes != no:
            return _truth(test) if yes else negate(_truth(test))
        case ast.IfExp(test, ast.Constant(bool(yes)), no):
            return _either(_truth(test), _truth(no)) if yes else _both(negate(_truth(test)), _truth(no))
        case ast.IfExp(test, yes, ast.Constant(bool(no))):
            return _either(negate(_truth(test)), _truth(yes)) if no else _both(_truth(test), _truth(yes))
    return node


def _simplify(node: ast.stmt) -> list[ast.stmt]:
    match node:
        case ast.If():
            node.test = _truth(node.test)
            if node.orelse and not node.body:
                node.test, node.body, node.orelse = negate(node.test), node.orelse, []
            if _ends(node.body):
                rest, node.orelse = node.orelse, []
                return [node, *rest]
    return [node]


def _restore_finally(body: list[ast.stmt]) -> list[ast.stmt]:
    """Python copies a `finally` block into a handler and after the `try`."""
    for position, node in enumerate(body):
        match node:
            case ast.Try(inner, [ast.ExceptHandler(None, None, [*cleanup, ast.Raise(None)])], [], []) if cleanup:
                copy = slice(position + 1, position + 1 + len(cleanup))
                jumps = any(isinstance(part, _JUMPS) for statement in inner for part in ast.walk(statement))
                if not jumps and _same(cleanup, body[copy]):
                    node.handlers, node.finalbody = [], cleanup
                    del body[copy]
    return body


class _Spelling(ast.NodeTransformer):
    """Writes out what has no syntax where it ended up, and drops the copies that only fixed an order."""

    def visit(self, node: Any) -> Any:
        match node:
            case ast.FunctionDef():
                self.generic_visit(node.args)
                return node
            case ast.Assign([target], ast.BinOp(left, op, right) as whole) if _is_augmented(target, left, whole):
                place: Any = target
                node = ast.AugAssign(place, op, right)
            case ast.For(iter=ast.Call(ast.Name("builtins:iter"), [iterable])):
                node.iter = iterable
            case ast.Subscript(slice=index):
                for part in index.elts if isinstance(index, ast.Tuple) else [index]:
                    vars(part)["indexes"] = True
            case ast.IfExp():
                node.test = _truth(node.test)
        match node := self.generic_visit(node):
            case ast.Slice():
                parts = [part or ast.Constant(None) for part in (node.lower, node.upper, node.step)]
                if "indexes" not in vars(node):
                    return call("builtins:slice", *parts)
                return ast.Slice(*(None if _same(part, ast.Constant(None)) else part for part in parts))
            case ast.BinOp(left, op, right) if getattr(node, "in_place", False):
                return call(
                    f"operator:i{_OPERATOR_NAMES.get(type(op).__name__, type(op).__name__.lower())}", left, right
                )
            case ast.JoinedStr():
                node.values = [piece for part in node.values for piece in _pieces(part)]
            case ast.FormattedValue(ast.JoinedStr([ast.FormattedValue(value, conversion, None)]), -1) if conversion > 0:
                node.value, node.conversion = value, conversion
            case ast.Starred(ast.List([ast.Starred() as inner])):
                return pure(inner)
            case ast.keyword(None, ast.Dict([None], [mapping])):
                node.value = mapping
            case ast.stmt() | ast.ExceptHandler() if getattr(node, "body", None) == []:
                vars(node)["body"] = [ast.Pass()]
        return node


def _is_augmented(target: ast.expr, left: ast.expr, value: ast.BinOp) -> bool:
    if not getattr(value, "in_place", False) or ast.unparse(target) != ast.unparse(left):
        return False
    return all(is_pure(step) for _, step in _steps(target))  # or its parts were worked out twice


def _pieces(part: ast.expr) -> list[ast.expr]:
    match part:
        case ast.FormattedValue(ast.JoinedStr(values), -1, None):
            return values
    return [part]

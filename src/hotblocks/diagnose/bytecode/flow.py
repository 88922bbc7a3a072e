"""Rebuilds `if`, loops, `with` and `try` by following every path through the code at once.

The path that is furthest behind moves first, so paths that meet are joined. Where Python has no statement for a jump,
a flag says where to go on. The result is right for any shape of jumps; `tidy` then takes most flags out again.
"""

from __future__ import annotations

import ast
from dataclasses import dataclass, replace

from hotblocks.diagnose.bytecode.graph import ControlFlowGraph
from hotblocks.diagnose.bytecode.instructions import PYTHON, Unsupported
from hotblocks.diagnose.bytecode.nodes import assign, is_temporary, literal, load, negate, pure, store
from hotblocks.diagnose.bytecode.operations import Machine
from hotblocks.diagnose.bytecode.state import HIDDEN, ClosureCell, Const, Fixed, LazyDisplay, Local, Marker, Path, Value

Bodies = tuple[list[ast.stmt], ...]
# These cannot raise, so they may run on either side of the edge of a `try` or `with`.
_SILENT = {"LABEL", "JUMP", "POP_TOP", "SWAP", "COPY", "LOAD_CONST", "PUSH_NULL", "RETURN_VALUE"}
_UNBIND = ["LOAD_CONST", "STORE_FAST", "DELETE_FAST"]  # what ends `except Kind as name`
_EXIT = "the __exit__ method of a with block"


@dataclass(frozen=True)
class Suite:
    """The body of a function, loop, `try`, `except` or `with`."""

    handler: int | None = None
    heads: frozenset[int] = frozenset()  # of the loops that it is in
    members: set[int] | None = None  # if it is itself a loop
    caught: Fixed | None = None


class Flow:
    """Builds a function's statements by following its jumps."""

    def __init__(self, machine: Machine) -> None:
        self.machine, self.ops, self.graph = machine, machine.ops, ControlFlowGraph(machine.ops)
        self._deleted = {machine.scope.local(op.arg) for op in self.ops if op.name == "DELETE_FAST"}
        self._steps_left = 20 * len(self.ops)

    def statements(self) -> list[ast.stmt]:
        body: list[ast.stmt] = []
        if self._run(Path(0, (body,), frozenset(self.machine.scope.parameters)), Suite()):
            raise Unsupported("it leaves a block that it did not enter")
        return body

    def _run(self, start: Path, suite: Suite) -> list[Path]:
        """Follow `start` through the suite, and return the paths that leave it."""
        paths, jumped, floor = [start], [], len(start.bodies)
        while True:
            staying = [path for path in paths if self._stays(path, suite)]
            if suite.members is not None:  # the others end in `break` or `continue`, so they pass nothing below
                jumped += [path for path in paths if path not in staying]
                paths = list(staying)
            if not staying:
                return paths + jumped
            self._steps_left -= 1
            if self._steps_left < 0:
                raise Unsupported("its jumps do not nest")
            path = min(staying, key=lambda path: self.graph.rank[path.at])
            meeting = [other for other in staying if other.at == path.at]
            if len(meeting) > 1:
                depth = max(
                    n for n in range(floor, len(path.bodies) + 1) if _within(meeting, path.bodies[:n]) == meeting
                )
                paths = self._gather_within(paths, path.bodies[:depth])
                continue
            is_branch = self.ops[path.at].name == "BRANCH"
            paths.remove(path)
            paths += self._advance(path, suite)
            depth = len(path.bodies)
            while is_branch and depth > floor and _is_short_circuit(paths, path.bodies[:depth]):
                depth -= 1
                paths = self._gather_within(paths, path.bodies[:depth])

    def _stays(self, path: Path, suite: Suite) -> bool:
        if path.at in suite.heads or self.ops[path.at].name == "POP_EXCEPT" or self._calls_exit(path):
            return False
        if suite.members is not None and path.at not in suite.members:
            return False
        return self._is_silent(path.at) or suite.handler in self.graph.handlers(path.at)

    def _is_silent(self, at: int) -> bool:
        return self.ops[at].name in _SILENT and at not in self.graph.loops

    def _calls_exit(self, path: Path) -> bool:
        op = self.ops[path.at]
        return op.name == "CALL" and isinstance(callee := path.stack[-op.arg], Marker) and callee.what == _EXIT

    def _advance(self, path: Path, suite: Suite) -> list[Path]:
        op, machine = self.ops[path.at], self.machine
        handlers = self.graph.handlers(path.at)
        if op.name not in _SILENT and handlers[0] != suite.handler:
            return self._try(path, suite, handlers[handlers.index(suite.handler) - 1])
        if path.at in self.graph.loops:
            return self._loop(path, suite)
        match op.name:
            case "JUMP":
                path.at = op.target
            case "BRANCH":
                (test,) = machine.take(path, 1)
                path.body.append(node := ast.If(negate(test) if op.arg else test, [], []))
                return [path.fork(path.at + 1, node.body), path.fork(op.target, node.orelse)]
            case "RETURN_VALUE":
                path.body.append(ast.Return(*machine.take(path, 1)))
                return []
            case "RAISE_VARARGS" | "RERAISE":
                if op.name == "RERAISE" and path.stack[-1] != suite.caught:
                    raise Unsupported("it raises an exception again outside its handler")
                path.body.append(ast.Raise(*machine.take(path, 0 if op.name == "RERAISE" else op.arg)))
                return []
            case "PUSH_EXC_INFO":
                path.stack.insert(-1, HIDDEN)
                path.at += 1
            case "BEFORE_WITH":
                return self._with(path, suite)
            case _:
                machine.step(path)
        return [path]

    def _settle(self, paths: list[Path], *, may_return: bool = True) -> list[Path]:
        """Advance each path while that needs no statement but `return`, so that paths to one place are seen to meet."""
        settled = []
        for path in paths:
            while self._is_silent(path.at) and self.ops[path.at].name != "RETURN_VALUE":
                self._advance(path, Suite())
            if may_return and self.ops[path.at].name == "RETURN_VALUE":
                self._advance(path, Suite())
            else:
                settled.append(path)
        return settled

    def _loop(self, path: Path, suite: Suite) -> list[Path]:
        head, op, machine = path.at, self.ops[path.at], self.machine
        path.stack = [
            machine.keep(path, machine.expression(path, value)) if isinstance(value, Local | LazyDisplay) else value
            for value in path.stack
        ]
        path.bound -= self._deleted
        inside = path.fork(head + 1, [])
        finished = []
        if op.name == "FOR_ITER":
            item = machine.temporary()
            inside.stack.append(item)
            node = ast.For(store(item.name), machine.expression(path, path.stack[-1]), inside.body, [], lineno=0)
            path.body.append(node)
            finished = [path.fork(op.target, node.orelse)]
            finished[0].stack[-1:] = [HIDDEN] * (2 if PYTHON >= (3, 12) else 0)
        else:
            path.body.append(ast.While(literal(True), inside.body, []))
        leaving = self._run(inside, replace(suite, heads=suite.heads | {head}, members=self.graph.loops[head]))
        leaving = self._settle(leaving)
        for again in (other for other in leaving if other.at == head):
            if again.stack != path.stack:
                raise Unsupported("a loop changes the stack")
            again.body.append(ast.Continue())
        breaks = [other for other in leaving if other.at != head]
        after = self._gather(breaks + self._settle(finished, may_return=False), path.bodies)
        for other in breaks:
            other.body.append(ast.Break())
        return after

    def _after_exception(self, path: Path, at: int, depth: int, body: list[ast.stmt]) -> Path:
        """The path that an exception raised after `path` takes. Only what cannot have changed is still known."""
        after = path.fork(at, body)
        after.stack = [
            value if isinstance(value, Fixed | Const | ClosureCell | Marker) else HIDDEN for value in path.stack
        ]
        after.stack[depth:] = [HIDDEN] * (depth - len(after.stack))
        after.bound -= self._deleted
        return after

    def _try(self, path: Path, suite: Suite, at: int | None) -> list[Path]:
        handler = next(op.handler for op in self.ops if op.handler and op.handler.at == at)
        caught = self.machine.temporary()
        clause = ast.ExceptHandler(None, caught.name, [])
        path.body.append(node := ast.Try([], [clause], [], []))
        failed = self._after_exception(path, handler.at, handler.depth, clause.body)
        failed.stack += [HIDDEN] * handler.extra + [caught] * (2 if PYTHON == (3, 10) else 1)
        leaving = self._run(path.fork(path.at, node.body), replace(suite, handler=at, members=None))
        for handled in self._run(failed, replace(suite, members=None, caught=caught)):
            popped = handled.pop(3 if PYTHON == (3, 10) else 1)
            if self.ops[handled.at].name != "POP_EXCEPT" or popped[-1] is not HIDDEN or caught in handled.stack:
                raise Unsupported("it leaves an exception handler in an unknown way")
            handled.at += 1
            if [op.name for op in self.ops[handled.at : handled.at + 3]] == _UNBIND:
                for _ in _UNBIND:
                    self.machine.step(handled)
            leaving += self._settle([handled])
        return self._gather(leaving, path.bodies)

    def _with(self, path: Path, suite: Suite) -> list[Path]:
        (manager,) = self.machine.take(path, 1)
        entered, exit_method = self.machine.temporary(), Marker(_EXIT)
        handler, *outer = self.graph.handlers(path.at + 1)
        if handler is None or outer[0] != suite.handler:
            raise Unsupported("a with block has no handler of its own")
        inside, position = path.fork(path.at + 1, []), len(path.body)
        inside.stack += [exit_method, entered]
        path.body.append(ast.With([ast.withitem(manager, store(entered.name))], inside.body, lineno=0))
        leaving = self._run(inside, replace(suite, handler=handler, members=None))
        for other in leaving:
            if not self._calls_exit(other) or other.pop(4) != [exit_method, *[Const(None)] * 3]:
                raise Unsupported("it leaves a with block in an unknown way")
            other.stack.append(HIDDEN)
            other.at += 1
        leaving = self._settle(leaving)
        # No statement runs when an exception is swallowed, so that path's flag is set before the block.
        before: list[ast.stmt] = []
        if (at := self.graph.suppressed(handler)) is not None:
            leaving += self._settle([self._after_exception(path, at, len(path.stack), before)], may_return=False)
        after = self._gather(leaving, path.bodies)
        path.body[position:position] = before
        return after

    def _gather_within(self, paths: list[Path], bodies: Bodies) -> list[Path]:
        inner = _within(paths, bodies)
        return [path for path in paths if path not in inner] + self._gather(inner, bodies)

    def _gather(self, paths: list[Path], bodies: Bodies) -> list[Path]:
        """Bring paths out to the end of `bodies[-1]`, leaving one path for each place that they go to."""
        places = sorted({path.at for path in paths}, key=self.graph.rank.__getitem__)
        flag, gathered = self.machine.temporary().name, []
        for number, at in enumerate(places):
            group = [path for path in paths if path.at == at]
            gathered.append(replace(self._join(group), bodies=bodies))
            for path in group if len(places) > 1 else []:
                path.body.append(assign(store(flag), literal(number == 0 if len(places) == 2 else number)))
            if at != places[-1]:
                test = pure(load(flag)) if len(places) == 2 else ast.Compare(load(flag), [ast.Eq()], [literal(number)])
                bodies[-1].append(node := ast.If(test, [], []))
                gathered[-1].bodies, bodies = (*bodies, node.body), (*bodies, node.orelse)
        return gathered

    def _join(self, paths: list[Path]) -> Path:
        """Merge paths that are at one instruction. A stack slot in which they differ becomes a temporary."""
        first = paths[0]
        if len({len(path.stack) for path in paths}) > 1 or any(path.renamed != first.renamed for path in paths):
            raise Unsupported("two ways meet with different stacks")

        def share(slot: int) -> Value:
            shared = self.machine.temporary()
            for path in paths:
                path.body.append(assign(store(shared.name), self.machine.expression(path, path.stack[slot])))
            return shared

        slots = enumerate(first.stack)
        stack = [value if all(path.stack[n] == value for path in paths) else share(n) for n, value in slots]
        if any(path.displays.get(key, items) != items for path in paths for key, items in first.displays.items()):
            stack = [share(n) if isinstance(value, LazyDisplay) else value for n, value in enumerate(stack)]
        return replace(first, stack=stack, bound=frozenset.intersection(*(path.bound for path in paths)))


def _within(paths: list[Path], bodies: Bodies) -> list[Path]:
    return [path for path in paths if any(body is bodies[-1] for body in path.bodies)]


def _is_short_circuit(paths: list[Path], bodies: Bodies) -> bool:
    """Whether the innermost block only works out a second condition, as in `if a and b`."""
    ways = _within(paths, bodies[:-1])
    if (
        len(ways) != 3
        or len({way.at for way in ways}) != 2
        or any(way.body or way.stack != ways[0].stack for way in ways)
    ):
        return False
    return _only_sets_temporaries(bodies[-1])


def _only_sets_temporaries(body: list[ast.stmt]) -> bool:
    return all(
        _only_sets_temporaries(node.body + node.orelse)
        if isinstance(node, ast.If)
        else isinstance(node, ast.Assign) and is_temporary(node.targets[0])
        for node in body
    )

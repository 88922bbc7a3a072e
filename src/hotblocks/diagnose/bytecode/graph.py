"""The shape of the control flow: the order of the instructions, the loops, and how exception handlers nest."""

from __future__ import annotations

from collections import defaultdict
from itertools import takewhile

from hotblocks.diagnose.bytecode.instructions import ENDS, PYTHON, Handler, Op


class ControlFlowGraph:
    """Ranks a function's instructions, and finds its loops and its chains of exception handlers."""

    def __init__(self, ops: list[Op]) -> None:
        self.ops = ops
        self.rank: dict[int, int] = {}  # loops aside, an instruction ranks after all that lead to it
        self.loops: dict[int, set[int]] = {}  # by head
        self._chains: dict[Handler | None, tuple[int | None, ...]] = {None: (None,)}
        sources: dict[int, list[int]] = defaultdict(list)
        back_edges = []
        seen, walk = {0}, [(0, self._successors(0))]
        while walk:
            at, successors = walk[-1]
            if not successors:
                self.rank[walk.pop()[0]] = -len(self.rank)
                continue
            following = successors.pop()
            sources[following].append(at)
            if following not in seen:
                seen.add(following)
                walk.append((following, self._successors(following)))
            elif following not in self.rank:
                back_edges.append((at, following))
        for tail, head in back_edges:
            members, todo = self.loops.setdefault(head, {head}), [tail]
            while todo:
                if (at := todo.pop()) not in members:
                    members.add(at)
                    todo += sources[at]
        for at in seen:
            if ops[at].name == "FOR_ITER":
                self.loops.setdefault(at, set()).update(range(at, ops[at].target))

    def _successors(self, at: int) -> list[int]:
        op = self.ops[at]
        found = [-1 if op.name in ENDS else at + 1, op.target, op.handler.at if op.handler else -1]
        return [following for following in found if following >= 0]

    def handlers(self, at: int) -> tuple[int | None, ...]:
        """Where an exception raised here goes, innermost first, ending in None for the caller."""
        handler = self.ops[at].handler
        if handler not in self._chains:
            assert handler
            names = [op.name for op in takewhile(lambda op: op.name != "RERAISE", self.ops[handler.at :])]
            steps = [name for name in names if name != "LABEL"]
            # These only restore the interpreter's own state, or a variable that a comprehension hid.
            implied = steps in (["COPY", "POP_EXCEPT"], ["INTRINSIC_STOPITERATION_ERROR"]) or (
                PYTHON >= (3, 12) and set(steps) <= {"SWAP", "POP_TOP", "STORE_FAST"}
            )
            chain = self.handlers(handler.at + len(names)) if implied else (handler.at, *self.handlers(handler.at))
            self._chains[handler] = chain
        return self._chains[handler]

    def suppressed(self, handler: int) -> int | None:
        """Where a `with` block goes on once `__exit__` has swallowed an exception."""
        at = next(op.target for op in self.ops[handler:] if op.name == "BRANCH")
        while self.ops[at].name != "POP_EXCEPT":
            at += 1
        at += 2 if PYTHON == (3, 10) else 3
        # Dynamo re-enters only context managers that swallow nothing, and ends this path in `raise None`.
        ahead = at
        while self.ops[ahead].name in ("LABEL", "LOAD_CONST", "POP_TOP"):
            ahead += 1
        ending = [(op.name, op.arg) for op in self.ops[ahead - 1 : ahead + 1]]
        return None if ending == [("LOAD_CONST", None), ("RAISE_VARARGS", 1)] else at

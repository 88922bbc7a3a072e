"""Reads the bytecode of Python 3.10 to 3.13 into one small instruction set, each instruction with its handler."""

from __future__ import annotations

import dis
import re
import sys
import types
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

PYTHON = sys.version_info[:2]


class Unsupported(Exception):
    """The code cannot be shown as Python, for the reason given."""


class Handler(NamedTuple):
    """The exception handler that covers an instruction."""

    at: int
    depth: int  # of the stack that it keeps
    extra: int  # values between that stack and the exception


@dataclass
class Op:
    """One instruction, in a form that is the same for every Python version."""

    name: str
    arg: Any = None
    target: int = -1
    handler: Handler | None = None


_IGNORED = "NOP RESUME PRECALL EXTENDED_ARG COPY_FREE_VARS GEN_START SETUP_FINALLY POP_BLOCK"
_SYMBOLS = dict(
    pair.split(":")
    for pair in re.findall(
        r"\S+",
        "ADD:+ SUBTRACT:- MULTIPLY:* TRUE_DIVIDE:/ FLOOR_DIVIDE:// MODULO:% POWER:** MATRIX_MULTIPLY:@ "
        "LSHIFT:<< RSHIFT:>> AND:& OR:| XOR:^",
    )
)
_SAME_AS: dict[str, list[tuple[Any, ...]]] = {
    **{name: [] for name in _IGNORED.split()},
    **{f"BINARY_{name}": [("BINARY_OP", symbol)] for name, symbol in _SYMBOLS.items()},
    **{f"INPLACE_{name}": [("BINARY_OP", symbol + "=")] for name, symbol in _SYMBOLS.items()},
    **{f"UNARY_{name}": [("UNARY", name)] for name in ("NOT", "NEGATIVE", "POSITIVE", "INVERT")},
    "INTRINSIC_UNARY_POSITIVE": [("UNARY", "POSITIVE")],
    "INTRINSIC_LIST_TO_TUPLE": [("LIST_TO_TUPLE",)],
    "DUP_TOP": [("COPY", 1)],
    "DUP_TOP_TWO": [("COPY", 2)] * 2,
    "END_FOR": [("POP_TOP",)] * (2 if PYTHON == (3, 12) else 1),
    "BINARY_SLICE": [("BUILD_SLICE", 2), ("BINARY_SUBSCR",)],
    "STORE_SLICE": [("BUILD_SLICE", 2), ("STORE_SUBSCR",)],
    "RETURN_GENERATOR": [("LOAD_CONST", None)],
    "SETUP_WITH": [("BEFORE_WITH",)],
    "FORMAT_SIMPLE": [("FORMAT_VALUE", 0)],
    "FORMAT_WITH_SPEC": [("FORMAT_VALUE", 4)],
}
ENDS = {"JUMP", "RETURN_VALUE", "RAISE_VARARGS", "RERAISE"}


def read(code: types.CodeType) -> list[Op]:
    if not (3, 10) <= PYTHON <= (3, 13):
        raise Unsupported("the bytecode of this Python version is not known")
    # `dis` takes the repr of each constant, and Dynamo's constants include whole namespaces.
    bytecode = dis.Bytecode(code.replace(co_consts=(None,) * len(code.co_consts)))
    instructions = list(bytecode)
    handlers = _handlers_from_blocks(instructions) if PYTHON == (3, 10) else _handlers_from_table(bytecode)
    ops: list[Op] = []
    index: dict[int, int] = {}
    keywords = False
    for this, following in zip(instructions, [*instructions[1:], instructions[-1]], strict=True):
        index[this.offset] = len(ops)
        if this.opname == "SET_FUNCTION_ATTRIBUTE" and ops[-1].name == "MAKE_FUNCTION":
            ops[-1].arg |= this.arg
            continue
        parts = _translate(this, following.opname, code, keywords)
        keywords = this.opname == "KW_NAMES" or (keywords and this.opname != "CALL")
        # A `while` loop needs a head of its own, outside whatever its first instruction opens.
        if this.is_jump_target and "FOR_ITER" not in (this.opname, following.opname if not parts else ""):
            parts = [("LABEL",), *parts]
        handler = handlers.get(this.offset)
        if PYTHON == (3, 13) and this.opname.startswith("POP_JUMP"):
            handler = ops[-1].handler  # what can raise is the truth test before it; the table may skip the jump
        ops += [replace(Op(*part), handler=handler) for part in parts]
    for op in ops:
        op.target = index.get(op.target, -1)
        op.handler = op.handler and op.handler._replace(at=index[op.handler.at])
    return ops


def _translate(this: dis.Instruction, following: str, code: types.CodeType, keywords: bool) -> list[tuple[Any, ...]]:
    """The fields of the `Op`s that stand for one of Python's instructions."""
    name, arg, value = this.argrepr if this.opname == "CALL_INTRINSIC_1" else this.opname, this.arg or 0, this.argval
    null: list[tuple[Any, ...]] = [("PUSH_NULL",)] if PYTHON >= (3, 13) else [("PUSH_NULL",), ("SWAP", 2)]
    # In 3.13 a truth test is a step of its own, which `if` and `not` already imply.
    to_bool = [] if following.startswith(("POP_JUMP", "UNARY_NOT", "EXTENDED_ARG")) else [("UNARY", "NOT")] * 2
    if name in _SAME_AS:
        return _SAME_AS[name]
    if test := re.fullmatch(r"POP_JUMP_(?:FORWARD_|BACKWARD_)?IF_(\w+)", name):
        is_none = [("LOAD_CONST", None), ("COMPARE_OP", "is")] if "NONE" in name else []
        return [*is_none, ("BRANCH", test[1] in ("TRUE", "NONE"), value)]
    match name:
        case "JUMP_FORWARD" | "JUMP_BACKWARD" | "JUMP_ABSOLUTE" | "JUMP_BACKWARD_NO_INTERRUPT":
            return [("JUMP", None, value)]
        case "JUMP_IF_TRUE_OR_POP" | "JUMP_IF_FALSE_OR_POP":
            return [("COPY", 1), ("BRANCH", "TRUE" in name, value), ("POP_TOP",)]
        case "JUMP_IF_NOT_EXC_MATCH":
            return [("CHECK_EXC_MATCH",), ("SWAP", 2), ("POP_TOP",), ("BRANCH", False, value)]
        case "FOR_ITER":
            return [(name, None, value)]
        case "ROT_TWO" | "ROT_THREE" | "ROT_FOUR" | "ROT_N":
            return [("SWAP", n) for n in range({"ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4}.get(name, arg), 1, -1)]
        case "LOAD_CONST" | "KW_NAMES" | "RETURN_CONST":
            return [("LOAD_CONST", code.co_consts[arg]), *[("RETURN_VALUE",)] * (name == "RETURN_CONST")]
        case "LOAD_FAST_CHECK" | "LOAD_CLOSURE":
            return [("LOAD_FAST", value)]
        case "LOAD_FAST_LOAD_FAST" | "STORE_FAST_LOAD_FAST" | "STORE_FAST_STORE_FAST":
            return list(zip(re.findall("[A-Z]+_FAST", name), value, strict=True))
        case "LOAD_GLOBAL" | "LOAD_ATTR" | "LOAD_SUPER_ATTR":
            return [(name, value), *(null if arg & 1 and (3, 11 if name == "LOAD_GLOBAL" else 12) <= PYTHON else [])]
        case "LOAD_METHOD":
            return [("LOAD_ATTR", value), *null]
        case "CALL" | "CALL_METHOD" | "CALL_KW" | "CALL_FUNCTION" | "CALL_FUNCTION_KW":
            return [("CALL_KW" if keywords or "KW" in name else "CALL", arg + (1 if "FUNCTION" in name else 2))]
        case "MAKE_FUNCTION":
            return [*[("POP_TOP",)] * (PYTHON == (3, 10)), (name, arg)]
        case "BINARY_OP":
            return [(name, this.argrepr)]
        case "COMPARE_OP":
            return [(name, value), *(to_bool if this.argrepr.startswith("bool") else [])]
        case "TO_BOOL":
            return list(to_bool)
        case "IS_OP" | "CONTAINS_OP":
            return [("COMPARE_OP", (("is", "is not") if name == "IS_OP" else ("in", "not in"))[arg])]
        case "FORMAT_VALUE" | "CONVERT_VALUE":
            return [("FORMAT_VALUE", arg)]
    return [(name, value)]


def _handlers_from_table(bytecode: Any) -> dict[int, Handler | None]:
    entries = bytecode.exception_entries
    return {at: Handler(e.target, e.depth, int(e.lasti)) for e in entries for at in range(e.start, e.end, 2)}


def _handlers_from_blocks(instructions: list[dis.Instruction]) -> dict[int, Handler | None]:
    """Each instruction's handler in Python 3.10, which has a stack of blocks and no table.

    None on that stack is an exception that is being handled.
    """
    handlers: dict[int, Handler | None] = {}
    todo: list[tuple[int, int, tuple[Handler | None, ...]]] = [(0, int(instructions[0].opname == "GEN_START"), ())]
    while todo:
        at, depth, blocks = todo.pop()
        if at in handlers:
            continue
        handlers[at] = next(filter(None, reversed(blocks)), None)
        this = instructions[at // 2]
        setup = this.opname.startswith("SETUP_") and this.opcode in dis.hasjrel
        if this.opcode in dis.hasjrel + dis.hasjabs:
            effect = dis.stack_effect(this.opcode, this.arg, jump=True)
            todo.append((this.argval, depth + effect, (*blocks, None) if setup else blocks))
        if setup:
            blocks += (Handler(this.argval, depth, 4),)
        elif this.opname in ("POP_BLOCK", "POP_EXCEPT"):
            blocks = blocks[:-1]
        if this.opname not in ENDS | {"JUMP_FORWARD", "JUMP_ABSOLUTE"}:
            todo.append((at + 2, depth + dis.stack_effect(this.opcode, this.arg, jump=False), blocks))
    return handlers

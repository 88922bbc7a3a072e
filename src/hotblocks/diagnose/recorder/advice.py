"""What a graph break or a changed value means, and what to do about it, for somebody who is no compiler engineer."""

from __future__ import annotations

import re
from typing import NamedTuple


class Advice(NamedTuple):
    """A problem's title, cause and fix, in plain words."""

    title: str
    cause: str
    fix: str


# Each pattern is looked for in torch's heading and explanation of the break. The first that matches counts.
_BREAKS = {
    r"Data-dependent (branching|assertion)": Advice(
        "A branch depends on a tensor's value",
        "Python needs the value to choose a branch, and it is only known once the graph has run.",
        "Compute both sides and pick with `torch.where`, or use `torch.cond`, or decide outside the compiled function.",
    ),
    r"Tensor\.(item|tolist)\(\)|Data dependent operator|Could not guard on data": Advice(
        "A tensor is turned into a Python number",
        "The graph has to end so that the value can be read, and on a GPU the program waits for it.",
        "Keep the value as a tensor, or read it outside the compiled function.",
    ),
    r"Dynamic shape operator|data-dependent output shape": Advice(
        "A result's size depends on a tensor's values",
        "Indexing with a mask, `nonzero` and `unique` give a size that is not known when compiling.",
        "Keep the size fixed: multiply by the mask, or use `torch.where` or `masked_fill`.",
    ),
    r"`print`|logging\.Logger|`_warnings\.warn|tqdm": Advice(
        "Printing or logging",
        "Output cannot be part of a graph.",
        "Move it out of the compiled function, or put it under `if not torch.compiler.is_compiling():`.",
    ),
    r"disable\(\)|graph_break\(\)|skip_frame\(\)": Advice(
        "The code asks not to be compiled",
        "It calls a function marked `torch.compiler.disable`, as offloading hooks are, or asks for a break.",
        "If that is meant, compile the parts between such calls, such as each block, and not the whole.",
    ),
    r"Tensor\.backward|backward\(\) with": Advice(
        "backward() inside compiled code",
        "The backward pass is compiled from the forward one, and cannot be started from inside it.",
        "Compile the model or the loss, and call `backward()` outside.",
    ),
    r"numpy": Advice(
        "A NumPy call",
        "This use of NumPy has no equivalent that torch can trace.",
        "Use the torch function, or compute it once outside and pass it in.",
    ),
    r"torch\.Generator|random": Advice(
        "A random generator",
        "A generator object has state that a graph cannot hold.",
        "Draw the random numbers outside the compiled function, and pass them in.",
    ),
    r"marked as skipped|Unsupported (function|method) call|builtin": Advice(
        "A call that cannot be traced",
        "The function is written in C, or belongs to a library that torch does not look into.",
        "Call it outside the compiled function, or register it with `torch.library.custom_op`.",
    ),
    r"context manager": Advice(
        "A `with` block that cannot be traced",
        "torch does not know what entering and leaving it does.",
        "Put the `with` round the call of the compiled function.",
    ),
}
_OTHER_BREAK = Advice(
    "", "torch cannot trace this line.", "Move it out of the compiled function, or see torch's hints."
)

# By the kind of change. The title is filled in with the value's name.
_RECOMPILES = {
    "size": Advice(
        "{} changed size",
        "The code was compiled for the earlier size.",
        "Pass `dynamic=True` to `torch.compile`, or pad to one size. Sizes 0 and 1 always get code of their own.",
    ),
    "none": Advice(
        "{} is None in only some calls",
        "None and a value each need code of their own.",
        "Always pass a value, such as a mask of ones, or accept the two versions.",
    ),
    "constant": Advice(
        "{} has a new value",
        "Python numbers, strings and flags are compiled in as constants.",
        "Pass a number that varies as a tensor, and keep counters out of compiled code.",
    ),
    "tensor": Advice(
        "{} is another kind of tensor",
        "Compiled code is made for one dtype, device, memory layout and `requires_grad`.",
        "Convert it before the call, with `.to(...)`, `.contiguous()` or `.detach()`, so that every call is alike.",
    ),
    "type": Advice(
        "{} changed type",
        "Each type needs code of its own.",
        "Convert it before the call, so that every call passes the same type.",
    ),
    "container": Advice(
        "{} changed length",
        "Lists and dicts are unrolled, so each length needs code of its own.",
        "Stack the items into one tensor, or keep the growing list outside the compiled function.",
    ),
    "object": Advice(
        "{} is another object",
        "The code was compiled for that very object.",
        "Make it once and use it again.",
    ),
    "setting": Advice(
        "{} changed",
        "Compiled code is made for one state of torch's global switches.",
        "Make every call, the warm-up too, under the same `no_grad`, `autocast` and other settings.",
    ),
}
_OTHER_RECOMPILE = Advice(
    "A guard failed", "Something that the code was compiled for has changed.", "Keep what the guard names the same."
)
_BLOCK_SIZE_FIX = (
    'Pass `shapes="dynamic"` to hotblocks, or keep to one size. Sizes 0 and 1 always get a graph of their own.'
)


def for_break(reason: str, detail: str) -> Advice:
    explanation = detail.partition("\n  Hint:")[0]
    known = (advice for pattern, advice in _BREAKS.items() if re.search(pattern, f"{reason}\n{explanation}"))
    return next(known, _OTHER_BREAK._replace(title=reason))


def for_recompile(kind: str | None, name: str, compiler: str) -> Advice:
    advice = _RECOMPILES.get(kind or "", _OTHER_RECOMPILE)
    if (kind, compiler) == ("size", "hotblocks"):
        advice = advice._replace(fix=_BLOCK_SIZE_FIX)
    return advice._replace(title=advice.title.format(name if " " in name else f"`{name}`"))

"""The torch calls that a function makes, and running its Python again to see that it still makes just those.

What people's own code reads cannot be listed: globals, the environment, generators. But it can only affect a result
through the calls that it makes. In a replay each call is answered from the transcript, so nothing is computed.
"""

from __future__ import annotations

import gc
import hashlib
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hotblocks._torch import pytree
from hotblocks.bundles.attributes import layout
from hotblocks.checksums import checksum
from hotblocks.compiler.snapshot.block import is_plain
from hotblocks.compiler.snapshot.values import SCALARS
from hotblocks.errors import CannotCompileError

Function = Callable[..., Sequence[Tensor]]

# These bring a tensor's values into Python, and a replay has none.
_READS_VALUES = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__contains__", "__repr__", "__format__"}
_READS_VALUES |= {"__bool__", "__int__", "__float__", "__complex__", "__index__", "__array__", "__dlpack__"}
_PLAIN = (*SCALARS, np.generic, torch.memory_format, torch.layout, range)


class KeepsTensorError(CannotCompileError):
    """A side effect, which a graph would drop."""


@dataclass(frozen=True)
class _Label:
    """A tensor in a transcript, by its number."""

    number: int


@dataclass
class Transcript:
    """The torch calls of one run of a function, in order."""

    steps: list[tuple[Any, str, Any]] = field(default_factory=list)  # a function, its arguments, and its result
    outsiders: list[bytes] = field(default_factory=list)  # checksums of the tensors that it found for itself
    returned: str = ""
    reads_values: bool = False

    def digest(self) -> str:
        """A hash of the calls, which is the same in any process with the same libraries."""
        lines = [f"{_name(function)}{arguments}" for function, arguments, _ in self.steps]
        return hashlib.sha256("\n".join([*lines, self.returned]).encode(errors="backslashreplace")).hexdigest()[:32]


def record(function: Function, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> tuple[Transcript, list[Tensor]]:
    """Runs a function. Returns its transcript and its outputs."""
    with _Recorder([*inputs, *weights]) as recorder:
        outputs = function(*inputs)
    recorder.transcript.returned = recorder.spell(outputs)
    recorder.transcript.outsiders = recorder.outsiders
    return recorder.transcript, list(outputs)


def repeats(transcript: Transcript, function: Function, count: int, weights: Sequence[Tensor]) -> bool:
    """Whether a function makes the calls of its transcript again, given `count` inputs like those recorded."""
    is_same, stand_ins = _replay(transcript, function, count, weights)
    if any(reference() is not None for reference in stand_ins):
        gc.collect()
        if any(reference() is not None for reference in stand_ins):
            raise KeepsTensorError("its code keeps a tensor of each call, which a graph would not")
    return is_same


def _replay(
    transcript: Transcript, function: Function, count: int, weights: Sequence[Tensor]
) -> tuple[bool, list[weakref.ref[Tensor]]]:
    inputs = [_stand_in() for _ in range(count)]
    player = _Player(transcript, inputs, weights)
    try:
        with player:
            outputs = function(*inputs)
        is_same = not player.differs and next(player.steps, None) is None
        is_same = is_same and player.spell(outputs) == transcript.returned and player.outsiders == transcript.outsiders
    except (_Differs, Exception):  # Whatever else went wrong does so again when it is really run.
        is_same = False
    return is_same, list(map(weakref.ref, player.stand_ins))


class _Labelling(TorchFunctionMode):
    """Numbers tensors in the order that they are met."""

    def __init__(self, given: Sequence[Tensor]) -> None:
        super().__init__()
        self.met: list[weakref.ref[Tensor]] = []
        self.outsiders: list[bytes] = []
        self._numbers: dict[int, int] = {}
        for tensor in given:
            self.add(tensor)

    def add(self, tensor: Tensor) -> int:
        self._numbers[id(tensor)] = len(self.met)
        self.met.append(weakref.ref(tensor))
        return len(self.met) - 1

    def number_of(self, tensor: Tensor) -> int | None:
        number = self._numbers.get(id(tensor))
        return number if number is not None and self.met[number]() is tensor else None

    def spell(self, value: Any) -> str:
        if isinstance(value, Tensor):
            if (number := self.number_of(value)) is not None:
                return f"#{number}"
            self.outsiders.append(checksum(value) if is_plain(value) else b"")
            return f"#{self.add(value)}:{layout(value)}"
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, tuple | list):
            return f"{type(value).__name__}({','.join(map(self.spell, value))})"
        if isinstance(value, dict):
            return self.spell(list(value.items())) if value else ""
        if isinstance(value, slice):
            return f"slice{self.spell((value.start, value.stop, value.step))}"
        if isinstance(value, np.ndarray):
            self.outsiders.append(hashlib.sha256(value.tobytes()).digest())
            return f"{value.dtype}{value.shape}"
        return type(value).__name__


class _Recorder(_Labelling):
    """A mode that runs each torch call and writes it into a transcript."""

    def __init__(self, given: Sequence[Tensor]) -> None:
        super().__init__(given)
        self.transcript = Transcript()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments, kwargs = self.spell((args, kwargs or {})), kwargs or {}
        result = func(*args, **kwargs)
        self.transcript.reads_values |= getattr(func, "__name__", "") in _READS_VALUES
        has_tensors = any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(result))
        answer = pytree.tree_map_only(Tensor, self._label, result) if has_tensors else _Plain(result)
        self.transcript.steps.append((func, arguments, answer))
        return result

    def _label(self, tensor: Tensor) -> _Label:
        number = self.number_of(tensor)
        return _Label(self.add(tensor) if number is None else number)


@dataclass(frozen=True)
class _Plain:
    """A call's result that holds no tensor."""

    value: Any


class _Differs(BaseException):
    """Ends a replay at its first other call. It is no Exception, so that the replayed code does not catch it."""


class _Player(_Labelling):
    """A mode that answers each torch call from a transcript."""

    def __init__(self, transcript: Transcript, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
        super().__init__([*inputs, *weights])
        self.steps, self.stand_ins, self.differs = iter(transcript.steps), list(inputs), False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.differs:  # The code is cleaning up.
            return func(*args, **(kwargs or {}))
        function, arguments, answer = next(self.steps, (None, "", None))
        if function != func or arguments != self.spell((args, kwargs or {})):
            self.differs = True
            raise _Differs
        if isinstance(answer, _Plain):
            return answer.value
        return (
            self._tensor(answer) if isinstance(answer, _Label) else pytree.tree_map_only(_Label, self._tensor, answer)
        )

    def _tensor(self, label: _Label) -> Tensor | None:
        if label.number == len(self.met):
            self.stand_ins.append(_stand_in())
            self.add(self.stand_ins[-1])
        return self.met[label.number]()


def _stand_in() -> Tensor:
    """An empty tensor for a replay, in which even its shape and device are asked for through the mode."""
    return torch.empty(0, device="meta")


def _name(function: Any) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    return function.__self__.__name__ if name == "__get__" and hasattr(function.__self__, "__name__") else name

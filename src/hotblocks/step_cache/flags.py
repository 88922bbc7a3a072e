"""Answers that may still be on a GPU. Reading one waits for the device, so they are gathered, and read at need."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

Flag = bool | Tensor


def is_far(value: Any) -> bool:
    """Whether reading it would wait for a device."""
    return isinstance(value, Tensor) and not value.is_cpu


def flag(answer: Flag) -> Flag:
    return answer if is_far(answer) else bool(answer)


def either(*flags: Flag) -> Flag:
    far = [each for each in flags if isinstance(each, Tensor)]
    if any(each is True for each in flags):
        return True
    return functools.reduce(lambda one, other: one | other.to(one.device), far) if far else False


def both(one: Flag, other: Flag) -> Flag:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one & other.to(one.device)
    return (other and one) if isinstance(one, Tensor) else (one and other)


def read(*numbers: Any) -> list[Any]:
    """Reads flags and numbers on the host, with one wait for all that are tensors, and none if there are none."""
    tensors = [each for each in numbers if isinstance(each, Tensor)]
    values = iter(torch.stack([each.to(tensors[0].device) for each in tensors]).tolist() if tensors else ())
    return [next(values) if isinstance(each, Tensor) else each for each in numbers]

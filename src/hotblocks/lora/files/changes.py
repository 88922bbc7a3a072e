"""What a LoRA does to one layer, in a form that is the same whichever trainer wrote it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

Shape = tuple[int, ...]
Rows = tuple[tuple[int, int], ...]  # the start and stop of each run

_BY_ROW = ("up", "up2", "diff", "bias", "new_weight", "new_bias", "magnitude")


@dataclass(frozen=True, eq=False)
class LayerChange:
    """One layer's share of a LoRA, with alpha multiplied in.

    | Role in `tensors`        | Means                                                              |
    |--------------------------|--------------------------------------------------------------------|
    | `down`, `up`             | add `up @ down` to the weight                                      |
    | `down2`, `up2`           | LoHa: first multiply that by `up2 @ down2`, element by element     |
    | `left`, `right`          | LoKr: add their Kronecker product, or its `rows`                   |
    | `diff`, `bias`           | add this to the weight, or to the bias                             |
    | `new_weight`, `new_bias` | put this in place of the weight, or of the bias                    |
    | `magnitude`              | peft's DoRA: the length of each row of the changed weight          |
    | `dora_scale`             | the same from kohya or LyCORIS; with one row, that of each column  |
    """

    name: str
    keys: Mapping[str, str]  # as the file has them, by their role there
    tensors: Mapping[str, Tensor]
    rows: Rows | None = None

    @property
    def key(self) -> str:
        return next((key for role, key in self.keys.items() if role != "alpha"), self.name)

    @property
    def matrix(self) -> tuple[int, int] | None:
        """The size of the change to the weight, with all but the first dimension flattened."""
        tensors = self.tensors
        if "up" in tensors:
            return len(tensors["up"]), tensors["down"].shape[1]
        if "left" in tensors:
            rows, columns = (a * b for a, b in zip(tensors["left"].shape, tensors["right"].shape, strict=True))
            return rows if self.rows is None else sum(stop - start for start, stop in self.rows), columns
        whole = tensors.get("diff", tensors.get("new_weight"))
        return None if whole is None else (len(whole), math.prod(whole.shape[1:]))

    @property
    def height(self) -> int:
        return self.matrix[0] if self.matrix else len(next(iter(self.tensors.values())))

    @property
    def is_zero(self) -> bool:
        """Whether it would leave any layer as it is."""
        if self.tensors.keys() & {"new_weight", "new_bias", "magnitude", "dora_scale"}:
            return False
        terms = (("down", "up", "down2", "up2"), ("left", "right"), ("diff",), ("bias",))
        products = ([self.tensors[role] for role in term if role in self.tensors] for term in terms)
        return not any(factors and all(factor.any() for factor in factors) for factors in products)

    def only_rows(self, rows: Tensor) -> LayerChange:
        """The part for one of the layers that the model's original code has as one, such as q of qkv."""
        if torch.equal(rows, torch.arange(self.height)):
            return self
        tensors = dict(self.tensors)
        for role, tensor in self.tensors.items():
            if role in _BY_ROW or (role == "dora_scale" and len(tensor) > 1):
                tensors[role] = tensor[rows.to(tensor.device)]
        if "up" in tensors and "up2" not in tensors:
            # kohya trains q, k and v apart if asked to, and saves them side by side with zeros between.
            used = tensors["up"].any(dim=0)
            if used.any() and not used.all():
                tensors["up"], tensors["down"] = tensors["up"][:, used], tensors["down"][used]
        return replace(self, tensors=tensors, rows=_runs(rows.tolist()) if "left" in tensors else None)


def weight_change(tensors: Mapping[str, Tensor], rows: Rows | None) -> Tensor | None:
    """The change to a weight, as a matrix, before any DoRA's scaling."""
    terms = []
    if "up" in tensors:
        product = tensors["up"] @ tensors["down"]
        terms.append(product * (tensors["up2"] @ tensors["down2"]) if "up2" in tensors else product)
    if "left" in tensors:
        left, right = tensors["left"], tensors["right"]
        product = (left[:, None, :, None] * right[None, :, None, :]).reshape(left.shape[0] * right.shape[0], -1)
        terms.append(take_rows(product, rows, dim=0))
    if "diff" in tensors:
        terms.append(tensors["diff"])
    return sum(terms[1:], terms[0]) if terms else None


def take_rows(tensor: Tensor, rows: Rows | None, dim: int) -> Tensor:
    return tensor if rows is None else torch.cat([tensor.narrow(dim, start, stop - start) for start, stop in rows], dim)


def _runs(rows: list[int]) -> Rows:
    runs: list[tuple[int, int]] = []
    for row in rows:
        runs.append((runs.pop()[0] if runs and runs[-1][1] == row else row, row + 1))
    return tuple(runs)

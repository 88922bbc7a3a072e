"""The pictures that a command starts from, and the flags that go with them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from hotblocks.errors import HotblocksError


@dataclass(frozen=True)
class Inputs:
    image: list[str]
    mask: str | None
    strength: float | None
    controlnet: list[str]
    control_image: list[str]
    control_scale: list[float]
    control_mode: list[int]

    def __post_init__(self) -> None:
        if self.mask is not None and not self.image:
            raise HotblocksError("--mask marks a part of an image. Add --image.")
        if self.strength is not None and not 0 < self.strength <= 1:
            raise HotblocksError(f"--strength cannot be {self.strength:g}. Use more than 0, and at most 1.")
        if not all(0 <= scale <= 100 for scale in self.control_scale):
            raise HotblocksError("--control-scale is out of range. Use 0 to 100; most ControlNets want 0.5 to 1.")
        images = len(self.control_image)
        if images and len(self.controlnet) > images:
            raise HotblocksError("Each --controlnet needs its own --control-image. Add one for each, in their order.")
        for flag, values in (("--control-scale", self.control_scale), ("--control-mode", self.control_mode)):
            if len(values) > 1 and len(values) != images:
                raise HotblocksError(f"{flag} is given {len(values)} times. Give one, or one for each --control-image.")

    def read(self) -> dict[str, Any]:
        """Flags for the pipeline's call, of those that were given."""
        from hotblocks.cli.images import read_image
        from hotblocks.cli.masks import read_mask

        images = [read_image(path) for path in self.image]
        flags = {
            "image": images,
            "mask": None if self.mask is None else read_mask(self.mask, images[0].size),
            "strength": self.strength,
            "control_image": [read_image(path) for path in self.control_image],
            "control_scale": self._for_each(self.control_scale),
            "control_mode": self._for_each(self.control_mode),
        }
        return {name: value for name, value in flags.items() if value}

    def _for_each(self, values: list[Any]) -> list[Any]:
        return values * max(len(self.control_image), 1) if len(values) == 1 else values

"""Tells the user's own lines from those of libraries."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

from hotblocks.diagnose.recorder.records import Place

_HOTBLOCKS = str(Path(__file__).parents[2]) + os.sep


def stack() -> list[FrameType]:
    """This thread's frames, innermost first, without the caller's own, which would make a cycle."""
    frames = []
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        frames.append(frame)
    return [frame for frame in frames if not frame.f_code.co_filename.startswith(os.path.dirname(__file__))]


def places_of(frames: Iterable[FrameType]) -> list[Place]:
    return [Place(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name) for frame in frames]


def nearest(places: Iterable[Place]) -> Place | None:
    """The first place that is a model's or a program's code, rather than the machinery that runs it."""
    return next((place for place in places if not _is_machinery(place.file)), None)


def nearest_own(places: Iterable[Place]) -> Place | None:
    """The first place that the user can edit."""
    return nearest(place for place in places if is_own(place))


def is_own(place: Place) -> bool:
    return not _is_machinery(place.file) and not {"site-packages", "dist-packages"} & set(Path(place.file).parts)


def is_ours(file: str) -> bool:
    return file.startswith(_HOTBLOCKS)


@functools.lru_cache(maxsize=4096)
def _is_machinery(file: str) -> bool:
    torch_folder = os.path.dirname(getattr(sys.modules.get("torch"), "__file__", None) or _HOTBLOCKS) + os.sep
    is_standard = file.startswith(sysconfig.get_path("stdlib") + os.sep) and "-packages" not in file
    return is_standard or file.startswith((_HOTBLOCKS, torch_folder, "<frozen"))

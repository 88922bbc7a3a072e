"""Tells a failure in a model's own code, as a wrong value in its configs causes, from one in hotblocks."""

from __future__ import annotations

import traceback

from hotblocks.errors import first_line

_MODEL_LIBRARIES = ("diffusers", "transformers")


def refusal_by_model(error: Exception) -> str | None:
    """One line on the error. None if it is ours, and so needs its traceback."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package == "hotblocks":
            return None
        if package in _MODEL_LIBRARIES:
            owner = f"{type(frame.f_locals['self']).__name__}." if "self" in frame.f_locals else ""
            return (
                f"{owner}{frame.f_code.co_name} in {package} failed ({first_line(error)}). "
                "Check the values in the model's config files, and the flags."
            )
    return None

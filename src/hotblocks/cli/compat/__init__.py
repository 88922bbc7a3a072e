"""Other tools' flags, translated into ours: a file for each tool, and here what those files share."""

from __future__ import annotations

import re
from typing import Annotated, Any

import typer

from hotblocks.errors import HotblocksError

Settings = dict[str, Any]  # by the names of our own flags; one that was not given is absent
MODEL_NAMES = {"stable_diffusion_unet": "sd2_unet", "sd2.1_unet": "sd2_unet", "sd1.4_unet": "sd_unet"}


def hidden(kind: Any, *spellings: str, **limits: Any) -> Any:
    return Annotated[kind | None, typer.Option(*spellings, hidden=True, **limits)]


def translate(settings: Settings, spelling: str, name: str, value: Any) -> None:
    """Give our setting the value that another tool's flag stands for."""
    if settings.setdefault(name, value) != value:
        raise HotblocksError(f"{spelling} contradicts the {name.replace('_', ' ')} that is also given. Leave one out.")


def refusal(tool: str, advice: dict[str, str], spelling: str) -> str | None:
    """The message for a tool's flag that we lack. `advice` has patterns for flags, less their dashes, in order."""
    bare = spelling.lstrip("-").replace("_", "-")
    found = next((text for pattern, text in advice.items() if re.fullmatch(pattern, bare)), None)
    return found and f"{tool}'s {spelling} is not supported: {found}."

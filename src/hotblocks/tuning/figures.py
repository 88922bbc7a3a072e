"""What the plot and the contact sheet share. pyplot is not used, so no window system is needed."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hotblocks.errors import HotblocksError, first_line

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DPI = 100
# Prompts and paths are not mathtext or LaTeX, whatever a matplotlibrc says.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def check_matplotlib() -> None:
    try:
        import matplotlib.figure  # noqa: F401
    except (ImportError, ValueError) as error:
        raise HotblocksError(
            f"tune draws its plot with matplotlib ({first_line(error)}). Run pip install 'hotblocks[tune]'"
        ) from None


def shortened(text: str, most: int) -> str:
    line = " ".join("".join(each if each.isprintable() else " " for each in text).split())
    return line if len(line) <= most else line[: most - 3] + "..."


def save(figure: Figure, path: Path) -> None:
    with warnings.catch_warnings():
        # The font draws a box for a letter that it lacks, and trials.json has the text itself.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(path, format="png", dpi=DPI, facecolor="white")

"""Reading a mask as people save it, into what pipelines expect: grey, the image's size, and white where to repaint."""

from __future__ import annotations

import warnings

import numpy as np
from PIL import Image

from hotblocks.cli.images import read_stored
from hotblocks.errors import HotblocksError, HotblocksWarning

_DARK, _LIGHT = 32, 224
_CONVENTION = "Paint what to replace white, on black."


def read_mask(path: str, size: tuple[int, int]) -> Image.Image:
    pixels = np.asarray(read_stored(path)[0].convert("RGBA"))
    # The brightest channel, so that red on black counts in full.
    values, alpha = pixels[..., :3].max(-1), pixels[..., 3]
    if alpha.min() < 128:
        values = _with_transparency(pixels, path)
    elif len(levels := np.unique(values)) == 2 and levels[0] == 0:  # a label map, such as 0 and 1
        values = (values > 0) * 255
    if values.max() < 128:
        raise HotblocksError(f"The mask {path} has nothing white, so nothing would be repainted. {_CONVENTION}")
    mask = Image.fromarray(values.astype(np.uint8))
    if abs(mask.width * size[1] / (mask.height * size[0]) - 1) > 0.02:
        raise HotblocksError(
            f"The mask {path} is {mask.width}x{mask.height} and the image {size[0]}x{size[1]}, which is another shape. "
            "Save the mask at the image's size."
        )
    return mask.resize(size, Image.Resampling.BILINEAR)


def _with_transparency(pixels: np.ndarray, path: str) -> np.ndarray:
    """Either white strokes on nothing, or a hole erased in black or in the picture. Tools write both, so say which."""
    colours, alpha = pixels[..., :3], pixels[..., 3]
    visible = colours[alpha >= 128]
    is_white, is_black = visible.min(-1, initial=255) >= _LIGHT, visible.max(-1, initial=0) <= _DARK
    if is_white.any() and (is_white | is_black).mean() > 0.9:
        part, values = "white", colours.max(-1) * (alpha / 255)
    elif not is_black.all() and np.ptp(visible, axis=0).max() < _DARK:
        raise HotblocksError(f"The mask {path} is one colour on transparency, so either could be meant. {_CONVENTION}")
    else:
        part, values = "transparent", 255 - alpha
    warnings.warn(f"The mask {path} has transparency. Its {part} part is repainted.", HotblocksWarning, 3)
    return values.round()

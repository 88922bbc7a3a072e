"""Reading photos as people have them, into the upright 8-bit sRGB that pipelines expect."""

from __future__ import annotations

import io
import os
import warnings

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from hotblocks.errors import HotblocksError, HotblocksWarning, first_line


def read_stored(path: str | os.PathLike[str]) -> tuple[Image.Image, bytes | None]:
    """Upright and in 8 bits, with its colour profile."""
    try:
        with Image.open(os.path.expanduser(path)) as stored:
            image = ImageOps.exif_transpose(stored)
    except UnidentifiedImageError:
        raise HotblocksError(f"{path} is not an image that Pillow can read. Convert it to PNG or JPEG.") from None
    except Image.DecompressionBombError:
        raise HotblocksError(f"{path} has too many pixels. Scale it down.") from None
    except (OSError, SyntaxError, ValueError) as error:
        if reason := getattr(error, "strerror", None):
            raise HotblocksError(f"Cannot read the image {path}: {reason}. Give the path of a local file.") from None
        raise HotblocksError(f"The image {path} is damaged ({first_line(error)}). Copy or export it again.") from None
    return _to_eight_bits(image), image.info.get("icc_profile")


def read_image(path: str | os.PathLike[str]) -> Image.Image:
    image, profile = read_stored(path)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    colours = _to_srgb(image, profile, path)
    # A new image also sheds the EXIF data and profile, which no longer describe these pixels.
    canvas = Image.new("RGB", image.size, "white")
    canvas.paste(colours, mask=alpha)
    return canvas


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion of deep greyscale clips at 255, which turns a photo white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    # Floats and 32-bit integers have no fixed white, so take the smallest usual one that holds the picture.
    whites = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    peak = float(values.max())
    white = next((white for white in whites if peak < 1.5 * white), peak)
    return Image.fromarray((values * (255 / white)).clip(0, 255).round().astype(np.uint8))


def _to_srgb(image: Image.Image, profile: bytes | None, path: str | os.PathLike[str]) -> Image.Image:
    if image.mode == "P":
        image = image.convert("RGBA")  # straight to RGB, Pillow warns about a palette's transparency
    if profile and image.mode != "LAB":
        mode = {"CMYK": "CMYK", "L": "L", "LA": "L", "1": "L"}.get(image.mode, "RGB")
        try:
            srgb = ImageCms.createProfile("sRGB")
            transform = ImageCms.buildTransform(ImageCms.getOpenProfile(io.BytesIO(profile)), srgb, mode, "RGB")
            return transform.apply(image.convert(mode))
        except ImageCms.PyCMSError:
            warnings.warn(f"{path} has an unusable colour profile, so it is read as sRGB.", HotblocksWarning, 2)
    return image.convert("RGB")

"""Input images for the presets that edit or animate one. They are drawn, so there is nothing to ship or download."""

from __future__ import annotations

from PIL import Image, ImageDraw, ImageOps

_SIDE = 1024


def draw_sample(name: str, width: int, height: int) -> Image.Image:
    sky = ImageOps.colorize(Image.linear_gradient("L"), "steelblue", "papayawhip").resize((_SIDE, _SIDE))
    {"lighthouse": _lighthouse, "balloon": _balloon}[name](ImageDraw.Draw(sky))
    return ImageOps.fit(sky, (width, height), Image.Resampling.LANCZOS)


def _lighthouse(pen: ImageDraw.ImageDraw) -> None:
    pen.ellipse((760, 260, 870, 370), "gold")
    pen.rectangle((0, 660, _SIDE, _SIDE), "teal")
    pen.ellipse((170, 670, 650, 800), "dimgray")
    for stripe in range(5):
        top, half = 350 + 70 * stripe, 40 + 6 * stripe
        corners = [(410 - half, top), (410 + half, top), (416 + half, top + 70), (404 - half, top + 70)]
        pen.polygon(corners, "white" if stripe % 2 else "firebrick")
    pen.rectangle((380, 300, 440, 350), "yellow", "black", width=4)
    pen.polygon([(365, 300), (410, 255), (455, 300)], "black")


def _balloon(pen: ImageDraw.ImageDraw) -> None:
    pen.ellipse((-300, 880, 1324, 1400), "olivedrab")
    for side in (-1, 1):
        pen.line((512 + 150 * side, 540, 512 + 40 * side, 730), "black", width=5)
    for half, colour in ((220, "darkorange"), (150, "white"), (70, "purple")):
        pen.ellipse((512 - half, 130, 512 + half, 630), colour)
    pen.rectangle((462, 730, 562, 810), "saddlebrown")

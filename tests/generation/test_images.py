import numpy as np
import pytest
from PIL import Image, ImageCms
from tiny_pipelines import input_image

from hotblocks import HotblocksError, HotblocksWarning
from hotblocks.generation.images import read_image


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), "png", (255, 255, 255)),
        ("RGBA", (255, 0, 0, 128), "png", (255, 127, 127)),
        ("LA", (0, 128), "png", (127, 127, 127)),
        ("L", 90, "jpg", (90, 90, 90)),
        ("1", 1, "png", (255, 255, 255)),
        ("P", (10, 200, 30), "gif", (10, 200, 30)),
        ("CMYK", (255, 0, 0, 0), "jpg", (0, 255, 255)),
        ("I;16", 100 * 257, "png", (100, 100, 100)),
        ("I;16", 200, "png", (1, 1, 1)),
        ("I;16B", 100 * 257, "tiff", (100, 100, 100)),
        ("I", 100 * 257, "tiff", (100, 100, 100)),
        ("F", 0.4, "tiff", (102, 102, 102)),
        ("LAB", (255, 128, 128), "tiff", (255, 255, 255)),
    ],
)
def test_every_mode_becomes_the_colour_that_a_viewer_shows(tmp_path, mode, colour, suffix, expected):
    Image.new(mode, (8, 8), colour).save(path := tmp_path / f"photo.{suffix}")
    image = read_image(path)
    assert image.mode == "RGB"
    np.testing.assert_allclose(image.getpixel((3, 3)), expected, atol=1)


def test_a_transparent_palette_entry_is_white(tmp_path):
    Image.new("P", (8, 8), (10, 20, 30)).save(path := tmp_path / "logo.png", transparency=0)
    assert read_image(path).getpixel((0, 0)) == (255, 255, 255)


def test_exif_rotation_is_applied_once(tmp_path):
    upright = input_image(height=8, width=4)
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(path := tmp_path / "phone.png", exif=exif)
    image = read_image(path)
    np.testing.assert_array_equal(image, upright)
    assert not image.getexif()


def test_a_colour_profile_is_applied(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_and_blue_swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    Image.new("RGB", (8, 8), "red").save(path := tmp_path / "wide.png", icc_profile=red_and_blue_swapped)
    np.testing.assert_allclose(read_image(path).getpixel((0, 0)), (0, 0, 255), atol=2)


def test_a_broken_colour_profile_is_a_warning(tmp_path):
    Image.new("RGB", (8, 8), "red").save(path := tmp_path / "odd.png", icc_profile=b"nonsense")
    with pytest.warns(HotblocksWarning, match="colour profile"):
        assert read_image(path).getpixel((0, 0)) == (255, 0, 0)


def test_unreadable_images(tmp_path):
    input_image().save(cut := tmp_path / "cut.png")
    cut.write_bytes(cut.read_bytes()[:500])
    (text := tmp_path / "text.jpg").write_text("hello")
    for path, message in [
        (cut, "damaged"),
        (text, "not an image"),
        (tmp_path / "no.png", "Cannot"),
        (tmp_path, "Cannot"),
    ]:
        with pytest.raises(HotblocksError, match=message):
            read_image(path)

import io

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image

from clip_voso.data.images import Normalise, Preprocess, UnreadableImage, decode

MEAN, STD = open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD


def encoded(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (encoded(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (encoded(Image.new("L", (8, 8), 77)), (77, 77, 77)),
        (encoded(Image.new("I;16", (8, 8), 32896)), (128, 128, 128)),
        (encoded(Image.new("I;16", (8, 8), 32896), "TIFF"), (128, 128, 128)),
        (encoded(Image.new("F", (8, 8), 0.5), "TIFF"), (128, 128, 128)),
        (encoded(Image.new("RGBA", (8, 8), (0, 0, 0, 0))), (255, 255, 255)),
        (encoded(Image.new("RGBA", (8, 8), (9, 80, 7, 255))), (9, 80, 7)),
        (encoded(Image.new("RGB", (8, 8), (0, 0, 255)).convert("P"), "GIF"), (0, 0, 255)),
        (encoded(Image.new("RGB", (8, 8), (1, 2, 3)), exif=b"Exif\0\0broken"), (1, 2, 3)),
    ],
    ids=["cmyk", "grey", "16-bit", "16-bit tiff", "float", "clear", "opaque", "palette", "bad exif"],
)
def test_every_mode_becomes_the_rgb_that_a_viewer_shows(data, colour):
    assert decode(data).getpixel((4, 4)) == pytest.approx(colour, abs=2)


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert decode(encoded(Image.new("RGB", (30, 10)), "JPEG", exif=exif)).size == (10, 30)


@pytest.mark.parametrize("draft", [False, True])
def test_damaged_files_are_unreadable(draft):
    whole = encoded(Image.effect_noise((64, 64), 50), "JPEG")
    for data in (b"", b"text", whole[: len(whole) // 2], encoded(Image.new("RGB", (4, 4)), "EPS")):
        with pytest.raises(UnreadableImage):
            decode(data, draft)


@pytest.mark.parametrize("mode", ["shortest", "squash", "longest"])
def test_preprocessing_equals_open_clips(mode):
    rng = np.random.default_rng(0)
    ours, theirs = (
        Preprocess((32, 32), MEAN, STD, resize_mode=mode),
        open_clip.image_transform(32, False, resize_mode=mode),
    )
    for height, width in rng.integers(12, 120, (40, 2)):
        image = Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8))
        torch.testing.assert_close(Normalise(ours)(ours.pixels(image)), theirs(image))


def test_a_thin_strip_is_not_blown_up():
    assert Preprocess((224, 224), MEAN, STD).pixels(Image.new("RGB", (1, 2_000_000))).shape == (3, 224, 224)

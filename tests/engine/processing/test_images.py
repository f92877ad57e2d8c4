import io
import json

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps

from engine.convert.processing.preprocessor import read_preprocessor
from engine.errors import GraphferryError
from engine.processing.images import decode, prepare
from tests.support.processing import photo, saved

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def flat(mode, colour):
    return Image.new(mode, (16, 16), colour)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_an_image_is_turned_as_its_exif_says(form):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        file = saved(photo(), form, exif=exif)
        upright = decode(file, "It", 1)
        assert upright.size == ((40, 30) if orientation < 5 else (30, 40))
        np.testing.assert_array_equal(upright, ImageOps.exif_transpose(Image.open(io.BytesIO(file))))


@pytest.mark.parametrize(
    ("file", "colour"),
    [
        (saved(flat("L", 90), "JPEG"), (90, 90, 90)),
        (saved(flat("1", 1)), (255, 255, 255)),
        (saved(flat("RGB", (0, 102, 204)).convert("P"), "GIF"), (0, 102, 204)),
        (saved(flat("P", 0), transparency=0), (255, 255, 255)),
        (saved(flat("RGBA", (0, 100, 200, 128)), "WEBP", lossless=True), (127, 177, 227)),
        (saved(flat("LA", (0, 0))), (255, 255, 255)),
        (saved(flat("CMYK", (255, 0, 0, 0)), "JPEG"), (0, 255, 255)),
        (saved(flat("CMYK", (255, 0, 0, 0)), "JPEG", icc_profile=SRGB), (0, 255, 255)),
        (saved(flat("I;16", 257 * 90)), (90, 90, 90)),
        (saved(flat("I;16", 257 * 90), "TIFF"), (90, 90, 90)),
        (saved(flat("RGB", (1, 2, 3)), exif=b"Exif\0\0not a TIFF header"), (1, 2, 3)),
    ],
    ids=range(11),
)
def test_every_kind_of_colour_becomes_what_a_viewer_shows(file, colour):
    np.testing.assert_allclose(decode(file, "It", 1), np.full((16, 16, 3), colour), atol=1)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        (b"", "it is empty"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "it is a HEIC image"),
        (b"%PDF-1.7", "it is a PDF document"),
        (saved(photo(), "JPEG")[:900], "is damaged"),
        (saved(flat("F", 0.5), "TIFF"), "no known white"),
        (saved(Image.new("1", (2000, 501))), "2000 x 501 pixels"),
        (saved(Image.new("1", (1, 2000))), "would be resized to 256 x 512000"),
    ],
    ids=range(7),
)
def test_a_file_that_cannot_be_used_is_named(file, text):
    with pytest.raises(GraphferryError, match=text):
        prepare(decode(file, "It", 1), read_preprocessor(b"imagenet"), "It", 1)


@pytest.mark.parametrize(
    ("config", "size", "resample", "box", "mean", "std"),
    [
        ("imagenet", (359, 256), 2, (68, 16, 292, 240), MEAN, STD),
        ({"feature_extractor_type": "ConvNextFeatureExtractor", "size": 224, "crop_pct": 0.875}, (359, 256), 3, (67, 16, 291, 240), 0.5, 0.5),
        ({"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 384}}, (384, 384), 3, None, 0.5, 0.5),
        ({"size": 32, "do_pad": False, "crop_size": None}, (32, 32), 2, None, 0.5, 0.5),
        ({"size": {"height": 10, "width": 20}, "resample": 0, "do_normalize": False}, (20, 10), 0, None, 0, 1),
        ({"image_processor_type": "MobileNetV2ImageProcessor", "size": 10, "crop_size": 13}, (14, 10), 2, (0, -2, 13, 11), 0.5, 0.5),
    ],
)  # fmt: skip
def test_a_preprocessor_resizes_crops_and_normalises(config, size, resample, box, mean, std):
    image = photo(359, 256)
    plan = read_preprocessor(config.encode() if isinstance(config, str) else json.dumps(config).encode("utf-16"))
    expected = (np.asarray(image.resize(size, resample).crop(box)) / 255 - mean) / std
    np.testing.assert_allclose(prepare(image, plan, "It", 1), expected.transpose(2, 0, 1), atol=1e-5)


@pytest.mark.parametrize(
    ("config", "text"),
    [
        ({"image_processor_type": "DetrImageProcessor"}, "'DetrImageProcessor', which is not implemented"),
        ({"size": 8, "do_pad": True, "do_flip_channel_order": True}, "'do_pad', 'do_flip_channel_order'"),
        ({"size": 8, "crop_pct": 0.9}, "for ViT: 'crop_pct'"),
        ({"size": {"shortest_edge": 8, "longest_edge": 9}}, "'longest_edge' in 'size'"),
        ({"size": 8, "crop_size": 4}, "Add 'do_center_crop'"),
        ({"size": 0}, "'size': 0"),
        ({"resample": "bicubic"}, "'resample': 'bicubic'"),
        ({"image_std": [1, 0, 1]}, "'image_std'"),
        ({"do_resize": "false"}, "'do_resize'"),
        ({}, "has no settings"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(config, text):
    with pytest.raises(GraphferryError, match=text):
        read_preprocessor(json.dumps(config).encode())

import colorsys

import numpy as np
import pytest
from PIL import Image, ImageEnhance
from scipy import ndimage

import pullback as pb
from pullback import data
from tests.helpers import assert_close, assert_equal

PICTURE = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
FLOATS = PICTURE.astype(np.float32) / 255


@pytest.mark.parametrize("factor", [0.4, 1.5])
@pytest.mark.parametrize(
    ("name", "theirs"),
    [("brightness", "Brightness"), ("contrast", "Contrast"), ("saturation", "Color")],
)
def test_a_colour_change_is_pillows(name, theirs, factor):
    expected = np.asarray(getattr(ImageEnhance, theirs)(Image.fromarray(PICTURE)).enhance(factor))
    found = data.ColorJitter(**{name: (factor, factor)})(PICTURE)
    assert found.dtype == np.uint8 and abs(found.astype(int) - expected).max() <= 1


def test_the_hue_turns_as_in_hsv_and_factors_cover_their_range():
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in FLOATS.reshape(-1, 3).tolist()]
    expected = [colorsys.hsv_to_rgb((h - 0.3) % 1, s, v) for h, s, v in hsv]
    assert_close(data.ColorJitter(hue=(-0.3, -0.3))(FLOATS).reshape(-1, 3), expected, 1e-4)
    jitter = data.ColorJitter(0.5, 0.5, 0.5, 0.5)
    with pb.eager():
        greys = [jitter(np.full((1, 1), 0.5)).item() for _ in range(200)]
    assert 0.25 <= min(greys) < 0.27 and 0.73 < max(greys) <= 0.75


def test_a_rotation_is_scipys_and_fills_the_corners():
    found = data.RandomRotation((30, 30), fill=-1)(FLOATS)
    expected = ndimage.rotate(FLOATS, 30, reshape=False, order=1)
    assert_close(found[3:-3, 4:-4], expected[3:-3, 4:-4], 1e-4)
    assert (found[0, 0] == -1).all()
    classes = 2**40 * np.arange(16).reshape(4, 4)
    assert_equal(data.RandomRotation((90, 90))(classes), np.rot90(classes))


def test_erasing_fills_one_rectangle_of_the_given_area_in_a_copy():
    image, erase, shares = (
        np.ones((40, 40, 2)),
        data.RandomErasing(0.75, (0.1, 0.2), value=(0, 2)),
        [],
    )
    for batch in data.Loader(data.map([image] * 200, erase), 200):
        for found in np.asarray(batch):
            gone = (found == [0, 2]).all(-1)
            assert_equal(gone, np.outer(gone.any(1), gone.any(0)))
            shares += [gone.mean()] * bool(gone.any())
    assert 130 < len(shares) < 170 and 0.09 < min(shares) < max(shares) < 0.22 and image.all()
    assert 0.7 < data.RandomErasing(1, (0.99, 1), (1, 1), "random")(image).std() < 1.3


def test_an_image_and_its_masks_move_together_and_masks_keep_their_values():
    mask = np.kron(
        np.random.default_rng(0).integers(0, 2, (4, 5)), np.full((16, 16), 255, np.uint8)
    )
    sample = {"image": mask / 255, "mask": mask.astype(np.uint8), "depth": mask / 2, "label": 3}
    transforms = [
        data.RandomCrop(60, padding=2),
        data.RandomHorizontalFlip(),
        data.Normalize(0.5, 0.5),
        data.RandomResizedCrop(48, (0.5, 1)),
        data.RandomRotation(40, fill=-1, mask_fill=7),
        data.RandomVerticalFlip(),
        data.Resize(40),
        data.CenterCrop(36),
    ]
    source = data.map([sample] * 16, *transforms, field="image", mask=["mask", "depth"])
    (batch,) = data.Loader(source, 16)
    images, masks, depths = (np.asarray(batch[key]) for key in ("image", "mask", "depth"))
    assert set(np.unique(masks)) == {0, 7, 255} and set(np.unique(depths)) == {0, 7, 127.5}
    assert ((images > 0) == (masks == 255)).mean((1, 2)).min() > 0.95
    assert len(np.unique(masks, axis=0)) == 16 and len(np.unique(images)) > 100


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: data.ColorJitter(hue=0.6), "hue must be"),
        (lambda: data.ColorJitter(-0.1), "brightness must be"),
        (lambda: data.ColorJitter(0.1)(FLOATS - 0.5), "before data.Normalize"),
        (lambda: data.ColorJitter(0.1)(FLOATS.T), "channels-last"),
        (lambda: data.RandomRotation(5, fill=-100)(PICTURE), "cannot be filled"),
        (lambda: data.RandomErasing(value="random")(PICTURE), "cannot be erased"),
        (lambda: data.map([], np.fliplr, field=0, mask=1), "a data.map of its own"),
        (lambda: data.map([], data.Resize(2), mask=1), "field=0, mask=1"),
        (lambda: data.map([(FLOATS, FLOATS[1:])], data.Resize(2), field=0, mask=1)[0], "not fit"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(pb.PullbackError, match=message):
        call()


def test_a_crop_pads_a_mask_with_its_own_value():
    pairs = [(np.ones((4, 4)), np.full((4, 4), 7))]
    crop = data.RandomCrop(6, padding=2, mask_fill=-100)
    image, mask = data.map(pairs, crop, field=0, mask=1)[0]
    assert set(image.flat) == {0, 1} and (mask == np.where(image, 7, -100)).all()

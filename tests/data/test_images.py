import os

import numpy as np
import pytest
from PIL import Image

import pullback as pb
from pullback import data

GRID = np.arange(24, dtype=np.float32).reshape(4, 6, 1)


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def palette():
    image = Image.new("P", (3, 2), 1)
    image.putpalette([0, 0, 0, 255, 51, 0])
    return image


def outcomes(transform, count=200, **options):
    (batch,) = data.Loader(data.map([GRID] * count, transform), count, seed=0, **options)
    return np.asarray(batch)


@pytest.mark.parametrize(
    ("image", "options", "colour"),
    [
        (Image.new("RGB", (3, 2), (255, 51, 0)), {}, [1, 0.2, 0]),
        (Image.new("L", (3, 2), 51), {}, [0.2] * 3),
        (Image.new("1", (3, 2), 1), {}, [1] * 3),
        (Image.new("I;16", (3, 2), 13107), {}, [0.2] * 3),
        (Image.new("RGBA", (3, 2), (255, 0, 0, 204)), {}, [1, 0.2, 0.2]),
        (Image.new("LA", (3, 2), (0, 204)), {}, [0.2] * 3),
        (palette(), {}, [1, 0.2, 0]),
        (palette(), {"transparency": 1}, [1] * 3),
    ],
)
def test_every_mode_gives_the_same_shape_and_range(tmp_path, image, options, colour):
    save(image, tmp_path / "a" / "one.png", **options)
    pixels, _ = data.ImageFolder(tmp_path)[0]
    np.testing.assert_allclose(pixels, np.full((2, 3, 3), colour, np.float32), 1e-6, strict=True)
    grey, _ = data.ImageFolder(tmp_path, channels=1)[0]
    luma = np.full((2, 3, 1), np.dot(colour, [0.299, 0.587, 0.114]), np.float32)
    np.testing.assert_allclose(grey, luma, atol=1 / 255, strict=True)


def test_classes_have_one_order_on_every_system(tmp_path):
    for name in ("ant", "Zebra"):
        save(Image.new("RGB", (2, 2)), tmp_path / name / "a.png")
    assert data.ImageFolder(tmp_path).classes == ["Zebra", "ant"]


@pytest.mark.usefixtures("start_method")
def test_stray_files_are_ignored_and_extensions_have_any_case(tmp_path):
    for name in ["dog/b.JPG", "dog/more/a.png", "cat/c.Jfif", ".cache/d.png", "cover.png"]:
        save(Image.new("RGB", (2, 2)), tmp_path / name)
    for name in ["dog/._b.JPG", "dog/Thumbs.db", "notes.txt"]:
        (tmp_path / name).write_text("stray")
    (tmp_path / "empty").mkdir()
    if os.name == "posix":  # On Windows, it takes a privilege.
        (tmp_path / "dog" / "loop").symlink_to(tmp_path)
    folder = data.ImageFolder(tmp_path)
    assert folder.classes == ["cat", "dog"]
    ((images, labels),) = data.Loader(folder, 9, workers=1)
    assert (images.shape, np.asarray(labels).tolist()) == ((3, 2, 2, 3), [0, 1, 1])
    assert data.ImageFolder(tmp_path, classes=["dog", "ant", "cat"]).labels == [2, 0, 0]
    with pytest.raises(data.DataError, match=r"\['dog'\], which are not among"):
        data.ImageFolder(tmp_path, classes=["cat"])


@pytest.mark.parametrize("name", ["one.png", "one.tiff"])
def test_a_photograph_is_turned_upright(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was turned: show it a quarter turn clockwise.
    save(Image.fromarray(GRID[..., 0].astype(np.uint8)), tmp_path / "a" / name, exif=exif)
    pixels, _ = data.ImageFolder(tmp_path, channels=1)[0]
    np.testing.assert_allclose(pixels, np.rot90(GRID, -1) / 255)


def test_bad_folders_and_files_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no folder at .*absent"):
        data.ImageFolder(tmp_path / "absent")
    save(Image.effect_noise((64, 64), 50), path := tmp_path / "a" / "cut.png")
    with pytest.raises(data.DataError, match="no folders with images"):
        data.ImageFolder(tmp_path / "a")
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(data.DataError, match=r"cut\.png: .*truncated"):
        data.ImageFolder(tmp_path)[0]
    (tmp_path / "a" / "phone.HEIC").touch()
    with pytest.raises(data.DataError, match=r"phone\.HEIC without a plugin"):
        data.ImageFolder(tmp_path)


def test_center_crop_and_normalize():
    np.testing.assert_array_equal(data.CenterCrop(2)(GRID), GRID[1:3, 2:4])
    assert data.Normalize([1, 2], [2, 4])(np.full((1, 1, 2), 3)).tolist() == [[[1, 0.25]]]


def test_resize_interpolates_between_pixel_centres():
    ramp = np.array([[[0, 8], [4, 0]]], np.uint8)
    expected = np.array([[[0, 8], [1, 6], [3, 2], [4, 0]]], np.uint8)
    np.testing.assert_array_equal(data.Resize((1, 4))(ramp), expected, strict=True)
    assert data.Resize(2)(GRID).shape == (2, 3, 1)
    assert data.Resize(8)(GRID[..., 0].T).shape == (12, 8)


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.int8, bool])
def test_resizing_a_mask_makes_up_no_class(dtype):
    mask = np.array([[0, 8]]).astype(dtype)
    np.testing.assert_array_equal(data.Resize((1, 4))(mask), mask.repeat(2, axis=1), strict=True)
    crop = data.RandomResizedCrop(4, scale=(1, 1), ratio=(2, 2))
    assert np.unique(crop(mask)).tolist() == mask[0].tolist()


def test_a_mask_of_bytes_is_known_by_its_palette_or_by_an_argument():
    mask = np.random.default_rng(0).integers(0, 9, (5, 7), np.uint8)
    expected = Image.fromarray(mask).resize((3, 9), Image.Resampling.NEAREST)
    np.testing.assert_array_equal(data.Resize((9, 3), nearest=True)(mask), expected)
    np.testing.assert_array_equal(data.Resize((9, 3))(Image.fromarray(mask).convert("P")), expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_mask_of_bytes_is_known_by_its_flat_regions_and_a_grey_picture_is_not(dtype):
    mask = np.zeros((20, 30), dtype)
    mask[4:11, 7:19], mask[15:] = 8, 255
    for transform in (data.Resize((13, 17)), data.Resize(47), data.RandomResizedCrop(9, (0.9, 1))):
        assert set(np.unique(transform(mask))) == {0, 8, 255}
    picture = data.Resize(31, nearest=False)(mask)
    bilevel = (mask > 0).astype(dtype) * np.iinfo(dtype).max
    for image in (picture, bilevel, np.stack([mask] * 3, -1)):
        np.testing.assert_array_equal(data.Resize(9)(image), data.Resize(9, nearest=False)(image))


def test_random_crop_reaches_every_place():
    padded = np.pad(GRID[..., 0], 1)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (4, 6)).reshape(9, -1)
    crops = outcomes(data.RandomCrop((4, 6), padding=1)).reshape(200, -1)
    np.testing.assert_array_equal(np.unique(crops, axis=0), np.unique(windows, axis=0))


def test_random_resized_crop_takes_the_share_and_shape_that_it_is_told():
    crops = outcomes(data.RandomResizedCrop((2, 3), scale=(0.25, 0.25), ratio=(1.5, 1.5)))
    assert (crops - crops[:, :1, :1] == GRID[:2, :3]).all()
    assert len(np.unique(crops[:, 0, 0])) == 3 * 4


@pytest.mark.usefixtures("start_method")
def test_flips_are_independent_and_the_same_in_any_worker():
    def flip(image):
        return data.RandomVerticalFlip()(data.RandomHorizontalFlip()(image))

    flipped = outcomes(flip)
    assert set(flipped[:, 0, 0, 0]) == {0, 5, 18, 23}
    np.testing.assert_array_equal(outcomes(flip, workers=2), flipped)
    np.testing.assert_array_equal(outcomes(flip, workers=2, threads=True), flipped)
    np.testing.assert_array_equal(data.RandomHorizontalFlip(1)(GRID), GRID[:, ::-1])
    np.testing.assert_array_equal(data.RandomVerticalFlip(0)(GRID), GRID)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: data.CenterCrop(5)(GRID), r"Cannot crop \(5, 5\)"),
        (lambda: data.CenterCrop(2)((GRID, 0)), "field=0"),
        (lambda: data.Normalize([0, 0, 0], 1)(GRID), "3 means"),
        (lambda: data.Normalize(0, 0), "above 0"),
        (lambda: data.Resize(0), "positive"),
        (lambda: data.Resize(2)(np.zeros(3)), r"shape \(3,\)"),
        (lambda: data.RandomHorizontalFlip(2), "from 0 to 1"),
        (lambda: data.RandomResizedCrop(2, scale=(1, 2)), "scale must be"),
    ],
)
def test_bad_arguments(action, message):
    with pytest.raises(pb.PullbackError, match=message):
        action()

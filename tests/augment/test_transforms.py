import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from sklearn.datasets import load_sample_image
from torchvision.transforms import v2

from osrbench.augment import functional
from osrbench.augment.crops import Crop, GaussianBlur, RandomResizedCrop, Resize
from osrbench.augment.transforms import (
    FIXED_OPERATIONS,
    RAND_AUGMENT_OPERATIONS,
    ColorJitter,
    Cutout,
    FixedMagnitudeRandAugment,
    RandAugment,
    RandomCropFlip,
    apply_augmentations,
)

PHOTO = Image.fromarray(load_sample_image("china.jpg")).resize((128, 96))
PATCHES = [
    *(PHOTO.crop((x, y, x + 32, y + 32)) for x in range(0, 128, 32) for y in range(0, 96, 32)),
    Image.new("RGB", (32, 32), (9, 200, 77)),
]


def make_affine_operation(get_matrix):
    return lambda image, magnitude: image.transform(image.size, Image.Transform.AFFINE, get_matrix(magnitude))


def solarize_add(image, magnitude):
    return ImageOps.solarize(image.point(lambda level: min(255, level + magnitude)), 128)


# Pillow's version of each operation, and the fraction of values that may differ. Pillow computes coordinates in 16-bit
# fixed point, so a point on the border between two pixels may be rounded either way.
PILLOW_OPERATIONS = {
    functional.autocontrast: (lambda image, _: ImageOps.autocontrast(image), 0),
    functional.equalize: (lambda image, _: ImageOps.equalize(image), 0),
    functional.brightness: (lambda image, magnitude: ImageEnhance.Brightness(image).enhance(magnitude), 0),
    functional.saturation: (lambda image, magnitude: ImageEnhance.Color(image).enhance(magnitude), 0),
    functional.contrast: (lambda image, magnitude: ImageEnhance.Contrast(image).enhance(magnitude), 0),
    functional.sharpness: (lambda image, magnitude: ImageEnhance.Sharpness(image).enhance(magnitude), 0),
    functional.posterize: (lambda image, magnitude: ImageOps.posterize(image, int(magnitude)), 0),
    functional.solarize: (ImageOps.solarize, 0),
    functional.solarize_add: (solarize_add, 0),
    functional.rotate: (Image.Image.rotate, 0.002),
    functional.shear_x: (make_affine_operation(lambda magnitude: (1, magnitude, 0, 0, 1, 0)), 0.005),
    functional.shear_y: (make_affine_operation(lambda magnitude: (1, 0, 0, magnitude, 1, 0)), 0.005),
    functional.translate_x: (make_affine_operation(lambda magnitude: (1, 0, 32 * magnitude, 0, 1, 0)), 0),
    functional.translate_y: (make_affine_operation(lambda magnitude: (1, 0, 0, 0, 1, 32 * magnitude)), 0),
}


def to_batch(images):
    return torch.from_numpy(np.stack([np.atleast_3d(image) for image in images])).permute(0, 3, 1, 2).contiguous()


def compute_errors(batch, expected_images):
    return (batch.int() - to_batch(expected_images)).abs()


def apply_to_patches(augmentation, random_values):
    """Augment every patch with the same random values."""
    return augmentation(to_batch(PATCHES), np.tile(random_values, (len(PATCHES), 1)))


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("index", range(1, len(RAND_AUGMENT_OPERATIONS)))
def test_rand_augment_operation_matches_pillow(index, mode):
    function, low, high = RAND_AUGMENT_OPERATIONS[index]
    reference, max_mismatch = PILLOW_OPERATIONS[function]
    images = [patch.convert(mode) for patch in PATCHES]
    levels = np.random.default_rng(0).random(len(images))
    random_values = np.column_stack([np.full_like(levels, (index + 0.5) / len(RAND_AUGMENT_OPERATIONS)), levels])
    expected = [reference(image, low + level * (high - low)) for image, level in zip(images, levels, strict=True)]
    assert (
        compute_errors(RandAugment(1)(to_batch(images), random_values), expected) > 1
    ).float().mean() <= max_mismatch


@pytest.mark.parametrize("index", range(len(FIXED_OPERATIONS)))
def test_fixed_magnitude_operation_matches_pillow(index):
    function, magnitude, is_signed = FIXED_OPERATIONS[index]
    reference, max_mismatch = PILLOW_OPERATIONS[function]
    augmented = apply_to_patches(FixedMagnitudeRandAugment(), [(index + 0.5) / 16, 0.2, 0, 0])
    expected = [reference(patch, -magnitude if is_signed else magnitude) for patch in PATCHES]
    assert (compute_errors(augmented, expected) > 1).float().mean() <= max_mismatch


@pytest.mark.parametrize(("top", "left", "is_flipped"), [(0, 8, False), (4, 4, False), (8, 1, True)])
def test_random_crop_flip_crops_reflected_image(top, left, is_flipped):
    padded = np.pad(to_batch(PATCHES), ((0, 0), (0, 0), (4, 4), (4, 4)), mode="reflect")
    crop = padded[..., top : top + 32, left : left + 32]
    random_values = [(top + 0.5) / 9, (left + 0.5) / 9, 0.2 if is_flipped else 0.7]
    assert np.array_equal(
        apply_to_patches(RandomCropFlip(4, flip=True), random_values), crop[..., ::-1] if is_flipped else crop
    )
    assert np.array_equal(apply_to_patches(RandomCropFlip(4, flip=False), random_values), crop)


@pytest.mark.parametrize(
    ("augmentation", "random_values", "box"),
    [
        (RandomCropFlip(4, flip=False, reflect=False), [0, 0.99, 0], (4, -4, 36, 28)),
        (Crop(28), [0.99, 0.3], (1, 4, 29, 32)),
        (Crop(28, center=True), [], (2, 2, 30, 30)),
    ],
)
def test_crop_matches_pillow(augmentation, random_values, box):
    assert not compute_errors(
        apply_to_patches(augmentation, random_values), [patch.crop(box) for patch in PATCHES]
    ).any()


@pytest.mark.parametrize(("x", "y", "box"), [(16, 12, (12, 8, 20, 16)), (2, 31, (0, 27, 8, 32))])
def test_cutout_fills_closed_square(x, y, box):
    expected = PATCHES[0].copy()
    ImageDraw.Draw(expected).rectangle(box, (125, 123, 114))
    random_values = np.array([[0.5, (31.9 - y) / 31, (31.9 - x) / 31]])
    assert torch.equal(Cutout((125, 123, 114))(to_batch(PATCHES[:1]), random_values), to_batch([expected]))


def test_resize_matches_pillow():
    expected = [patch.resize((36, 36), Image.Resampling.BICUBIC) for patch in PATCHES]
    assert (compute_errors(apply_to_patches(Resize(36), []), expected) > 1).float().mean() < 0.002


@pytest.mark.parametrize("size", [32, 20])
def test_random_resized_crop_matches_pillow(size):
    crop = RandomResizedCrop(size, 0.2)
    random_values = np.random.default_rng(0).random((len(PATCHES), crop.random_value_count))
    corners, extents = crop.sample_boxes(32, random_values)
    boxes = np.hstack([corners[:, ::-1], (corners + extents)[:, ::-1]])
    expected = [
        patch.crop(tuple(box)).resize((size, size), Image.Resampling.BILINEAR)
        for patch, box in zip(PATCHES, boxes, strict=True)
    ]
    assert compute_errors(crop(to_batch(PATCHES), random_values), expected).max() <= 1


def test_random_resized_crop_boxes_are_distributed_like_torchvision():
    crop = RandomResizedCrop(32, 0.2)
    boxes = np.hstack(crop.sample_boxes(32, np.random.default_rng(0).random((4000, crop.random_value_count))))
    torch.manual_seed(0)
    expected = np.array([v2.RandomResizedCrop.get_params(PATCHES[0], (0.2, 1), (3 / 4, 4 / 3)) for _ in range(4000)])
    np.testing.assert_allclose(boxes.mean(0), expected.mean(0), atol=0.35)
    np.testing.assert_allclose(boxes.std(0), expected.std(0), atol=0.35)


@pytest.mark.parametrize("shift", [-0.1, 0.07])
def test_hue_matches_torchvision(shift):
    images = to_batch(PATCHES)
    expected = (255 * v2.functional.adjust_hue(images / 255, shift)).round()
    assert (functional.hue(images, torch.tensor(shift)) - expected).abs().max() <= 1


def test_gaussian_blur_approximates_pillow():
    expected = [patch.filter(ImageFilter.GaussianBlur(1.05)) for patch in PATCHES]
    assert compute_errors(apply_to_patches(GaussianBlur(), [0.0, 0.5]), expected).float().mean() < 1


def test_gaussian_blur_skips_half_of_draws():
    assert torch.equal(apply_to_patches(GaussianBlur(), [0.6, 0.6]), to_batch(PATCHES))


def test_color_jitter_applies_operations_in_drawn_order():
    jittered = apply_to_patches(ColorJitter(), [1.0, 0.0, 0.75, 0.5, 0.3, 0.1, 0.2, 0.9, 0.5, 0.5])
    expected = PATCHES
    for enhancer, factor in ((ImageEnhance.Contrast, 0.6), (ImageEnhance.Color, 1.2), (ImageEnhance.Brightness, 1.4)):
        expected = [enhancer(image).enhance(factor) for image in expected]
    assert compute_errors(jittered, expected).max() <= 4  # Each operation adds a level, which the next ones amplify.


def test_color_jitter_converts_to_grayscale():
    jittered = apply_to_patches(ColorJitter(), [1.0, 0.0, 0.75, 0.5, 0.3, 0.1, 0.2, 0.9, 0.9, 0.1])
    assert not compute_errors(jittered, [patch.convert("L").convert("RGB") for patch in PATCHES]).any()


@pytest.mark.parametrize(
    "augmentations",
    [
        (RandomCropFlip(4, flip=True), RandAugment(3), Cutout((125, 123, 114))),
        (RandomResizedCrop(32, 0.2), ColorJitter(), FixedMagnitudeRandAugment(), Crop(30)),
    ],
)
def test_augmentation_depends_only_on_own_random_values(augmentations):
    images = to_batch([PATCHES[5]] * 100)
    random_values = np.random.default_rng(0).random((100, 40))
    batched = apply_augmentations(images, augmentations, random_values)
    separate = torch.cat([apply_augmentations(images[:1], augmentations, row[None]) for row in random_values])
    assert len(batched.unique(dim=0)) > 95  # A few become black.
    assert torch.equal(batched, separate)
    assert torch.equal(images, to_batch([PATCHES[5]] * 100))

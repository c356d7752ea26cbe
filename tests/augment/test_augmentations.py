import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from rankmatch_jax.augment import geometry, images, vectors, volumes

GRAY = (geometry.GREY,) * 3
PIXELS = (np.random.default_rng(0).beta(2, 4, (40, 48, 3)) * 230 + 10).astype(np.uint8)


def apply_affine(image, *matrix):
    return image.transform(image.size, Image.Transform.AFFINE, matrix, fillcolor=GRAY)


PILLOW_OPERATIONS = {
    "identity": lambda image, magnitude: image,
    "autocontrast": lambda image, magnitude: ImageOps.autocontrast(image),
    "equalize": lambda image, magnitude: ImageOps.equalize(image),
    "brightness": lambda image, magnitude: ImageEnhance.Brightness(image).enhance(magnitude),
    "color": lambda image, magnitude: ImageEnhance.Color(image).enhance(magnitude),
    "contrast": lambda image, magnitude: ImageEnhance.Contrast(image).enhance(magnitude),
    "sharpness": lambda image, magnitude: ImageEnhance.Sharpness(image).enhance(magnitude),
    "posterize": lambda image, magnitude: ImageOps.posterize(image, int(magnitude)),
    "solarize": lambda image, magnitude: ImageOps.solarize(image, magnitude),
    "rotate": lambda image, magnitude: image.rotate(magnitude, fillcolor=GRAY),
    "shear_x": lambda image, magnitude: apply_affine(image, 1, magnitude, 0, 0, 1, 0),
    "shear_y": lambda image, magnitude: apply_affine(image, 1, 0, 0, magnitude, 1, 0),
    "translate_x": lambda image, magnitude: apply_affine(
        image, 1, 0, magnitude * image.width, 0, 1, 0
    ),
    "translate_y": lambda image, magnitude: apply_affine(
        image, 1, 0, 0, 0, 1, magnitude * image.height
    ),
}


def test_operation_tables_list_all_randaugment_operations():
    assert [*images.COLOR_OPERATIONS, *images.GEOMETRIC_OPERATIONS] == list(PILLOW_OPERATIONS)


@pytest.mark.parametrize("name", images.COLOR_OPERATIONS)
@pytest.mark.parametrize("pixels", [PIXELS, np.full_like(PIXELS, 77)], ids=["noise", "flat"])
def test_color_operation_matches_pillow(name, pixels):
    operation, low, high = images.COLOR_OPERATIONS[name]
    magnitudes = low + (high - low) * np.array([0.03, 0.41, 0.97], np.float32)
    batched = jax.jit(jax.vmap(operation, (None, 0)))(pixels, magnitudes)
    for magnitude, result in zip(magnitudes, batched, strict=True):
        expected = np.asarray(
            PILLOW_OPERATIONS[name](Image.fromarray(pixels), float(magnitude)), int
        )
        assert result.dtype == np.uint8
        assert np.abs(np.asarray(result) - expected).max() <= 1


@pytest.mark.parametrize("name", images.GEOMETRIC_OPERATIONS)
@pytest.mark.parametrize("fraction", [0.03, 0.41, 0.97])
def test_geometric_operation_matches_pillow(name, fraction):
    make_matrix, low, high = images.GEOMETRIC_OPERATIONS[name]
    magnitude = low + fraction * (high - low)
    result = jax.jit(geometry.warp)(PIXELS, make_matrix(PIXELS.shape, magnitude)[None])
    expected = np.asarray(PILLOW_OPERATIONS[name](Image.fromarray(PIXELS), magnitude))
    assert np.mean(result == expected) > 0.99


def test_warp_combined_operations_match_sequential_operations():
    padded = np.pad(PIXELS[:, ::-1], ((5, 5), (5, 5), (0, 0)), "reflect")
    image = Image.fromarray(padded[5 + 3 : 45 + 3, 5 - 4 : 53 - 4])
    expected = np.array(
        PILLOW_OPERATIONS["shear_x"](PILLOW_OPERATIONS["rotate"](image, 17.0), 0.213)
    )
    expected[2:9, 30:37] = GRAY
    matrices = jnp.stack([geometry.rotate((40, 48), 17.0), geometry.shear_x((40, 48), 0.213)])
    result = geometry.warp(jnp.array(PIXELS), matrices, True, (3, -4), (2, 30, 9, 37))
    assert np.mean(result == expected) > 0.99


def test_weak_images_cover_all_flips_and_padded_crops():
    pixels = PIXELS[:16, :16]
    padded = np.pad(pixels, ((2, 2), (2, 2), (0, 0)), "reflect")
    crops = {
        source[y : y + 16, x : x + 16].tobytes()
        for source in (padded, padded[:, ::-1])
        for y, x in np.ndindex(5, 5)
    }
    views = jax.jit(images.weak)(jax.random.key(0), np.stack([pixels] * 600))
    assert {view.tobytes() for view in np.asarray(views)} == crops


def test_strong_images_differ_by_sample_and_are_deterministic_by_key():
    strong, batch = jax.jit(images.strong), np.stack([PIXELS] * 64)
    views = np.asarray(strong(jax.random.key(0), batch))
    assert views.dtype == np.uint8
    assert len({view.tobytes() for view in views}) == 64
    assert np.mean([(view == GRAY).all(-1).any() for view in views]) > 0.8
    np.testing.assert_array_equal(views, strong(jax.random.key(0), batch))


def test_weak_volumes_are_flipped_and_shifted_on_each_axis():
    volume = np.zeros((200, 22, 22, 22, 1), np.uint8)
    volume[:, 4, 4, 4] = 200
    coordinates = np.argwhere(jax.jit(volumes.weak)(jax.random.key(0), volume))
    assert len(coordinates) == 200
    for axis in (1, 2, 3):
        assert set(coordinates[:, axis]) == {*range(2, 7), *range(15, 20)}
    assert len(np.unique(jax.jit(volumes.strong)(jax.random.key(0), volume))) > 10


def test_vector_augmentation_preserves_mean():
    ones = jnp.ones((200, 200))
    strong = vectors.strong(jax.random.key(0), ones, 0.1, 0.3)
    assert vectors.weak(jax.random.key(0), ones, 0.1).std() == pytest.approx(0.1, abs=0.005)
    assert (strong == 0).mean() == pytest.approx(0.3, abs=0.01)
    assert strong.mean() == pytest.approx(1, abs=0.02)

import dataclasses
import io
import json
import struct
import sys

import imagecodecs
import nibabel
import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from rankmatch_jax import from_arrays
from rankmatch_jax.data.decoding import raw_image
from rankmatch_jax.data.decoding.input_spec import ImageSpec, InputSpec, VectorSpec, VolumeSpec
from rankmatch_jax.data.parallel import map_with_errors
from rankmatch_jax.data.validation import validate_dataset
from tests.data.image_files import HEIC_CONTENT, write_dicom
from tests.helpers import make_samples, require_real_data

QUADRANTS = np.kron(
    [[[200, 0, 0], [0, 200, 0]], [[0, 0, 200], [255, 255, 255]]], np.ones((16, 16, 1))
)
QUADRANTS = QUADRANTS.astype(np.uint8)
QUADRANT_IMAGE = Image.fromarray(QUADRANTS)
IMAGE_SPEC = ImageSpec()
HEAD_SCAN_SPEC = VolumeSpec(field_of_view_mm=(260, 260, 220), normalize_per_scan=True)


def save_and_decode(directory, image, name, **options):
    image.save(directory / name, **options)
    return IMAGE_SPEC.decode(directory / name, 32).astype(int)


@pytest.mark.parametrize(
    ("mode", "name"), [("P", "a.png"), ("RGBA", "a.png"), ("CMYK", "a.tif"), ("CMYK", "a.jpg")]
)
def test_decode_color_mode_gives_rgb(tmp_path, mode, name):
    image = QUADRANT_IMAGE.quantize() if mode == "P" else QUADRANT_IMAGE.convert(mode)
    assert np.abs(save_and_decode(tmp_path, image, name) - QUADRANTS).mean() < 3


def test_decode_gray_of_8_or_16_bits_gives_same_levels(tmp_path):
    gray = QUADRANTS[..., 0]
    for pixels in (gray, gray.astype(np.uint16) * 257):
        assert (
            save_and_decode(tmp_path, Image.fromarray(pixels), "a.png") == gray[..., None]
        ).all()


def test_decode_transparent_image_gives_white(tmp_path):
    assert (
        save_and_decode(tmp_path, Image.new("RGBA", (5, 90), (9, 9, 9, 0)), "a.png") == 255
    ).all()


def test_decode_exif_orientation_gives_upright_image(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = QUADRANT_IMAGE.resize((320, 640), Image.Resampling.NEAREST).rotate(90, expand=True)
    assert (
        np.abs(save_and_decode(tmp_path, stored, "a.jpg", exif=exif, quality=95) - QUADRANTS).mean()
        < 8
    )


def test_decode_unreadable_file_names_cause(tmp_path, monkeypatch):
    buffer = io.BytesIO()
    Image.effect_noise((64, 64), 50).save(buffer, "JPEG")
    (tmp_path / "truncated.jpg").write_bytes(buffer.getvalue()[:-500])
    Image.new("L", (200, 200)).save(tmp_path / "large.png")
    QUADRANT_IMAGE.save(tmp_path / "stack.tif", save_all=True, append_images=[QUADRANT_IMAGE])
    monkeypatch.setattr(raw_image, "MAX_PIXELS", 10_000)
    files = [tmp_path / name for name in ("absent.jpg", "truncated.jpg", "large.png", "stack.tif")]
    errors = map_with_errors(lambda file: IMAGE_SPEC.decode(file, 8), files, chunk_size=32)
    for error, expected in zip(
        errors, ("missing", "truncated", "limit", "stack of 2"), strict=True
    ):
        assert expected in error
    assert ImageSpec(allow_truncated=True).decode(files[1], 8).shape == (8, 8, 3)


def test_decode_malformed_metadata_is_ignored(tmp_path):
    malformed_exif = (
        b"Exif\0\0II*\0\x08\0\0\0\x02\0"
        + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
        + struct.pack("<HHII", 0x0112, 3, 1, 3)
        + bytes(4)
    )
    pixels = save_and_decode(
        tmp_path, QUADRANT_IMAGE.rotate(180), "a.jpg", exif=malformed_exif, quality=95
    )
    assert np.abs(pixels - QUADRANTS).mean() < 8
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()[:150]
    text = PngImagePlugin.PngInfo()
    text.add_text("notes", "x" * 3_000_000, zip=True)
    for options in ({"icc_profile": profile}, {"pnginfo": text}):
        assert (save_and_decode(tmp_path, QUADRANT_IMAGE, "a.png", **options) == QUADRANTS).all()


@pytest.fixture
def without_heif_plugin(monkeypatch):
    Image.init()
    monkeypatch.setattr(Image, "ID", [plugin for plugin in Image.ID if plugin != "HEIF"])


@pytest.mark.parametrize("name", ["IMG_1.jpg", "IMG_1.HEIC"])
def test_decode_heic_with_any_suffix_gives_pixels(tmp_path, without_heif_plugin, name):
    (tmp_path / name).write_bytes(HEIC_CONTENT)
    assert np.abs(IMAGE_SPEC.decode(tmp_path / name, 32).astype(int) - QUADRANTS).mean() < 8


def test_decode_heic_without_plugin_names_package(tmp_path, monkeypatch, without_heif_plugin):
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    (tmp_path / "a.jpg").write_bytes(HEIC_CONTENT)
    with pytest.raises(ValueError, match="pip install pi-heif"):
        IMAGE_SPEC.decode(tmp_path / "a.jpg", 32)


def test_map_with_errors_multiline_error_keeps_every_line():
    def raise_error(source):
        raise RuntimeError("missing dependencies:\n\tgdcm - requires gdcm>=3")

    expected = ["missing dependencies: gdcm - requires gdcm>=3"]
    assert list(map_with_errors(raise_error, [None], chunk_size=32)) == expected


HIGH_BIT_DEPTH_WRITERS = {
    "12.png": lambda path, x: Image.fromarray((x * 4095).astype(np.uint16)).save(path),
    "thermal.png": lambda path, x: Image.fromarray((29_000 + x * 900).astype(np.uint16)).save(path),
    "signed.tif": lambda path, x: Image.fromarray((x * 2000 - 1000).astype(np.int32)).save(path),
    "float.tif": lambda path, x: Image.fromarray((20 + x * 17).astype(np.float32)).save(path),
    "rgb.png": lambda path, x: path.write_bytes(
        imagecodecs.png_encode(np.dstack([x * 1023] * 3).astype(np.uint16))
    ),
    "rgb.tif": lambda path, x: path.write_bytes(
        imagecodecs.tiff_encode(np.dstack([x * 1023] * 3).astype(np.uint16))
    ),
    "ct.dcm": lambda path, x: write_dicom(
        path, (x * 3000).astype(np.uint16), RescaleSlope=1, RescaleIntercept=-1024
    ),
}


@pytest.mark.parametrize("name", HIGH_BIT_DEPTH_WRITERS)
def test_decode_high_bit_depth_images_share_one_window(tmp_path, name):
    ramp = np.linspace(0, 0.5, 32 * 32).reshape(32, 32)
    files = [tmp_path / f"{n}{name}" for n in range(6)]
    for index, file in enumerate(files):
        HIGH_BIT_DEPTH_WRITERS[name](file, ramp + 0.1 * index)
    pixels = (
        make_samples(from_arrays(files, np.arange(6.0))).inputs.decode(32)[np.arange(6)].astype(int)
    )
    assert np.ptp(pixels) > 200
    np.testing.assert_allclose(np.diff(pixels.mean((1, 2, 3))), np.ptp(pixels) / 10, atol=1)


@pytest.mark.parametrize(
    ("unit", "spacing", "suffix"),
    [("meter", 0.01, "nii"), ("micron", 100, "nii.gz"), ("mm", 0.1, "mgz")],
)
def test_volume_spec_any_unit_fits_field_of_view(tmp_path, unit, spacing, suffix):
    files = [tmp_path / f"{index}.{suffix}" for index in range(5)]
    for index, file in enumerate(files):
        voxels = np.full((20, 20, 10), -1000, np.float32)
        voxels[5:15, 5:15] = 100 * index - 500
        scan = (nibabel.MGHImage if suffix == "mgz" else nibabel.Nifti1Image)(
            voxels, np.diag([spacing] * 3 + [1])
        )
        if suffix != "mgz":
            scan.header.set_xyzt_units(unit)
        scan.to_filename(file)
    inputs = make_samples(from_arrays(files, np.arange(5.0))).inputs
    assert inputs.input_spec.field_of_view_mm[0] == pytest.approx(
        20 * spacing * {"meter": 1000, "micron": 0.001, "mm": 1}[unit], rel=0.13
    )
    volumes = inputs.decode(16)[np.arange(5)]
    assert volumes.shape == (5, 16, 16, 8, 1)
    assert np.mean(volumes[-1] > 128) == pytest.approx(0.23, abs=0.06)
    assert (np.diff(volumes.max((1, 2, 3, 4)).astype(int)) > 15).all()


def test_duplicates_reencoded_images_match_and_similar_frames_differ(tmp_path):
    def make_scene(seed):
        return Image.fromarray(
            np.random.default_rng(seed).integers(0, 256, (9, 12, 3), np.uint8)
        ).resize((240, 180))

    make_scene(0).save(tmp_path / "a.png")
    make_scene(0).save(tmp_path / "b.jpg", quality=70)
    make_scene(0).resize((100, 75)).save(tmp_path / "c.jpg")
    for name, x in (("d.png", 50), ("e.png", 60)):
        frame = make_scene(1)
        frame.paste("white", (x, 80, x + 6, 92))
        frame.save(tmp_path / name)
    make_scene(2).save(tmp_path / "f.png")
    validated = validate_dataset(from_arrays(tmp_path, np.arange(6.0)))
    assert validated.duplicate_ids.tolist() == [0, 0, 0, 1, 2, 3]


def test_decode_volume_with_permuted_axes_gives_same_voxels(tmp_path):
    voxels = np.zeros((40, 30, 20), np.float32)
    voxels[25:35, 5:15, 5:15] = 900
    scan = nibabel.Nifti1Image(voxels, np.diag([4, 6, 8, 1.0]))
    scan.to_filename(tmp_path / "a.nii")
    scan.as_reoriented([[2, -1], [0, 1], [1, -1]]).to_filename(tmp_path / "b.nii.gz")
    a, b = (HEAD_SCAN_SPEC.decode(tmp_path / n, 65).astype(int) for n in ("a.nii", "b.nii.gz"))
    assert np.abs(a - b).max() <= 1
    assert a.sum() / 255 * 4**3 == pytest.approx(40 * 60 * 80, rel=0.05)


def test_decode_real_brain_scan_preserves_volume():
    volume = HEAD_SCAN_SPEC.decode(require_real_data("formats/ch2bet.nii.gz"), 130)
    assert volume.shape == (130, 130, 110, 1)
    assert 1.5 < np.sum(volume > 40) * 2**3 / 1e6 < 2.1  # Liters.


@pytest.mark.parametrize(
    ("input_spec", "source_shape", "expected_shape"),
    [
        (ImageSpec(version=1, depth_windows=((16, 0.0, 0.0, 9.0),)), (5, 7, 3), (13, 13, 3)),
        (HEAD_SCAN_SPEC, (5, 7, 6, 1), (13, 13, 11, 1)),
        (VectorSpec(feature_dim=4), (4,), (4,)),
    ],
)
def test_input_spec_restored_from_json_decodes_to_its_shape(
    input_spec, source_shape, expected_shape
):
    restored = InputSpec.from_json(json.loads(json.dumps(dataclasses.asdict(input_spec))))
    assert restored == input_spec
    array = restored.decode(np.ones(source_shape, np.uint8), 13)
    assert array.shape == restored.get_shape(13) == expected_shape
    assert array.dtype == restored.dtype


def test_volume_spec_fit_keeps_declared_field_of_view():
    file_stats, _ = VolumeSpec().inspect_file(np.ones((8, 16, 32, 1), np.float32))
    assert VolumeSpec().fit(file_stats[None]).field_of_view_mm == (8, 16, 32)
    assert HEAD_SCAN_SPEC.fit(file_stats[None]).field_of_view_mm == (260, 260, 220)

"""DICOM's display attributes, TIFF layouts, and sets that mix bit depths."""

import dataclasses
import functools
import json
import shutil

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image, ImageOps
from pydicom import uid

from rankmatch_jax import UserError, from_arrays
from rankmatch_jax.data.decoding.bit_depths import fit_depth_windows, select_window
from rankmatch_jax.data.decoding.input_spec import ImageSpec, InputSpec
from rankmatch_jax.data.file_scan import FileScan
from rankmatch_jax.data.window_setting import apply_window_setting
from rankmatch_jax.experiments.data_loading import load_dataset
from tests.data.image_files import write_dicom, write_packed_tiff

SIZE = 16
# In a linear ramp of 256 steps, all bytes of a sample are equal, which would hide byte order.
RAMP = np.linspace(0, 1, SIZE * SIZE).reshape(SIZE, SIZE) ** 1.1
COLOR_RAMP = np.dstack([RAMP, RAMP.T, 1 - RAMP])
CT_ATTRIBUTES = {"RescaleSlope": 1, "RescaleIntercept": -1024}
HEAD_WINDOW = {"WindowCenter": [40, 500], "WindowWidth": [80, 2000]}


def quantize_values(values, bit_depth, dtype=np.uint16):
    return np.rint(values * (2**bit_depth - 1)).astype(dtype)


def fit_files(paths, window=None, **fields):
    dataset = from_arrays(paths, np.arange(float(len(paths))))
    dataset = apply_window_setting(
        dataclasses.replace(dataset, input_spec=ImageSpec(**fields)), window
    )
    scan = FileScan(paths, dataset.input_spec)
    assert not scan.errors
    return dataset.input_spec.fit(scan.file_stats)


def decode_files(paths, window=None, **fields):
    """Returns `[files, SIZE, SIZE, 3]` from 0 to 1, with an input spec fitted to `paths`."""
    input_spec = fit_files(paths, window, **fields)
    return np.stack([input_spec.decode(path, SIZE) for path in paths]) / 255


def assert_decodes_to(path, expected, window=None, tolerance=0.01):
    expected = np.broadcast_to(np.atleast_3d(expected), (SIZE, SIZE, 3))
    np.testing.assert_allclose(decode_files([path], window)[0], expected, atol=tolerance)


def write_head_ct(path, photometric="MONOCHROME2", **attributes):
    """Writes -40 to 120 HU with one row of padding, and returns the HU and the padding's mask."""
    hounsfield = np.rint(160 * RAMP - 40)
    stored = (hounsfield + 1024).astype(np.int16)
    stored[-1] = -2000
    write_dicom(
        path, stored, 16, photometric, PixelPaddingValue=-2000, **CT_ATTRIBUTES, **attributes
    )
    return hounsfield, stored == -2000


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
def test_dicom_voi_window_matches_standard_formula(tmp_path, photometric, function):
    path = tmp_path / "a.dcm"
    hounsfield, padding = write_head_ct(path, photometric, VOILUTFunction=function, **HEAD_WINDOW)
    expected = {
        "LINEAR": hounsfield / 79,
        "LINEAR_EXACT": hounsfield / 80,
        "SIGMOID": 1 / (1 + np.exp(-4 * (hounsfield - 40) / 80)),
    }[function].clip(0, 1)
    expected = 1 - expected if photometric == "MONOCHROME1" else expected
    assert_decodes_to(path, np.where(padding, 0, expected), tolerance=0.002)


@pytest.mark.parametrize(
    ("window", "attributes", "low", "high"),
    [
        ("0,100", HEAD_WINDOW, -50, 50),
        ("raw", HEAD_WINDOW, -48, 112),
        (None, {}, -48, 112),
        (None, {"WindowCenter": 40, "WindowWidth": 0}, -48, 112),
    ],
)
def test_dicom_without_voi_window_excludes_padding(tmp_path, window, attributes, low, high):
    hounsfield, padding = write_head_ct(tmp_path / "a.dcm", **attributes)
    expected = np.where(padding, 0, (hounsfield - low) / (high - low)).clip(0, 1)
    assert_decodes_to(tmp_path / "a.dcm", expected, window)


@pytest.mark.parametrize("window", ["40", "40,0", "a,b", "nan,1", "1,2,3", ""])
def test_window_setting_malformed_raises(window):
    dataset = from_arrays(np.zeros((2, 4, 4, 3), np.uint8), np.arange(2.0))
    with pytest.raises(UserError, match=f"data.window is '{window}'"):
        apply_window_setting(dataset, window)


def test_dicom_voi_lut_overrides_window(tmp_path):
    lut = pydicom.Dataset()
    lut.add_new("LUTDescriptor", "US", [81, 0, 12])
    lut.add_new("LUTData", "OW", quantize_values(np.linspace(0, 1, 81) ** 2, 12).tobytes())
    hounsfield, padding = write_head_ct(tmp_path / "a.dcm", VOILUTSequence=[lut], **HEAD_WINDOW)
    assert_decodes_to(tmp_path / "a.dcm", np.where(padding, 0, (hounsfield / 80).clip(0, 1) ** 2))


@pytest.mark.parametrize("bit_depth", [12, 16])
def test_dicom_signed_monochrome1_is_inverted(tmp_path, bit_depth):
    stored = (quantize_values(RAMP, bit_depth, int) - 2 ** (bit_depth - 1)).astype(np.int16)
    assert_decodes_to(write_dicom(tmp_path / "a.png", stored, bit_depth, "MONOCHROME1"), 1 - RAMP)


@pytest.mark.parametrize(
    ("syntax", "encode", "offset"),
    [
        (uid.JPEGLosslessSV1, functools.partial(imagecodecs.ljpeg_encode, bitspersample=12), 0),
        (uid.JPEGLossless, functools.partial(imagecodecs.ljpeg_encode, bitspersample=12), 2048),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode, 2048),
        (uid.JPEGExtended12Bit, functools.partial(imagecodecs.jpeg8_encode, level=99), 0),
    ],
)
def test_dicom_jpeg_syntax_decodes(tmp_path, syntax, encode, offset):
    stored = (quantize_values(RAMP, 12, int) - offset).astype(np.int16 if offset else np.uint16)
    assert_decodes_to(write_dicom(tmp_path / "a.dcm", stored, 12, codec=(syntax, encode)), RAMP)


def test_image_spec_version_1_ignores_voi_window(tmp_path):
    hounsfield, padding = write_head_ct(tmp_path / "a.dcm", **HEAD_WINDOW)
    input_spec = fit_files([tmp_path / "a.dcm"], version=1)
    assert input_spec == ImageSpec(version=1, float_window=(-3072, 256))
    expected = np.rint((np.where(padding, -3024, hounsfield) + 3072) * 255 / 3328)
    np.testing.assert_array_equal(input_spec.decode(tmp_path / "a.dcm", SIZE)[..., 0], expected)
    assert fit_files([tmp_path / "a.dcm"]) == ImageSpec()


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"])
@pytest.mark.parametrize("byte_order", "<>")
def test_tiff_layouts_decode_to_same_image(tmp_path, dtype, byte_order):
    low, high = (0, 1) if dtype[0] == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    alpha = RAMP[::-1, :, None] / 2 + 0.5
    over_white = COLOR_RAMP * alpha + 1 - alpha
    planar = {"photometric": "rgb", "planarconfig": "separate"}
    layouts = [
        (RAMP, {"compression": "lzw", "predictor": True}, RAMP),
        (RAMP, {"tile": (32, 32), "bigtiff": True}, RAMP),
        (1 - RAMP, {"photometric": "miniswhite"}, RAMP),
        (COLOR_RAMP, {"photometric": "rgb"}, COLOR_RAMP),
        (COLOR_RAMP.transpose(2, 0, 1), planar | {"tile": (16, 16)}, COLOR_RAMP),
    ]
    if dtype[0] != "i":
        rgba = np.dstack([COLOR_RAMP, alpha]).transpose(2, 0, 1)
        gray = {"photometric": "minisblack", "extrasamples": ["unassalpha"]}
        premultiplied = {"photometric": "rgb", "extrasamples": ["assocalpha"]}
        layouts += [
            (rgba, planar | {"extrasamples": ["unassalpha"]}, over_white),
            (np.dstack([RAMP, alpha]), gray, over_white[..., 0]),
            (np.dstack([COLOR_RAMP * alpha, alpha]), premultiplied, over_white),
            (np.dstack([1 - COLOR_RAMP, 0 * RAMP]), {"photometric": "separated"}, COLOR_RAMP),
        ]
    for values, options, expected in layouts:
        samples = (low + values * (high - low)).astype(dtype)
        tifffile.imwrite(tmp_path / "a.tif", samples, byteorder=byte_order, **options)
        assert_decodes_to(tmp_path / "a.tif", expected, tolerance=0.02)


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("is_signed", [False, True])
def test_tiff_every_bit_depth_spans_black_to_white(tmp_path, byte_order, is_signed):
    for bit_depth in range(8 if is_signed else 1, 33):
        values = quantize_values(RAMP, bit_depth, np.int64)
        stored = values - is_signed * 2 ** (bit_depth - 1)
        path = write_packed_tiff(tmp_path / f"{bit_depth}.tif", stored, bit_depth, byte_order)
        assert_decodes_to(path, values / (2**bit_depth - 1))


@pytest.mark.parametrize("bit_depth", [8, 16])
def test_tiff_palette_gives_its_colors(tmp_path, bit_depth):
    palette = np.zeros((3, 2**bit_depth), np.uint16)
    palette[:, -256:] = quantize_values(COLOR_RAMP, 16).reshape(-1, 3).T
    indices = np.arange(2**bit_depth, dtype=f"uint{bit_depth}")[-256:].reshape(SIZE, SIZE)
    tifffile.imwrite(tmp_path / "a.tif", indices, photometric="palette", colormap=palette)
    assert_decodes_to(tmp_path / "a.tif", COLOR_RAMP)


@pytest.mark.parametrize(
    ("mode", "compression"),
    [("1", "group4"), ("YCbCr", "jpeg"), ("RGB", "jpeg"), ("L", "packbits")],
)
def test_tiff_written_by_pillow_matches_pillow(tmp_path, mode, compression):
    image = Image.fromarray(quantize_values(COLOR_RAMP, 8, np.uint8)).convert(mode)
    image.save(tmp_path / "a.tif", compression=compression)
    with Image.open(tmp_path / "a.tif") as expected:
        assert_decodes_to(tmp_path / "a.tif", np.asarray(expected.convert("RGB")) / 255)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_tiff_orientation_matches_pillow(tmp_path, orientation):
    tag = (274, "H", 1, orientation, True)
    tifffile.imwrite(tmp_path / "a.tif", quantize_values(COLOR_RAMP, 16), extratags=[tag])
    image = Image.fromarray(quantize_values(COLOR_RAMP, 8, np.uint8))
    image.getexif()[274] = orientation
    assert_decodes_to(tmp_path / "a.tif", np.asarray(ImageOps.exif_transpose(image)) / 255)


def write_image(path, values, bit_depth):
    samples = quantize_values(values, bit_depth)
    color = np.dstack([samples] * 3)
    match path.suffix:
        case ".dcm":
            write_dicom(path, samples, bit_depth)
        case ".tif":
            write_packed_tiff(path, samples, bit_depth, "<")
        case ".tiff":
            tifffile.imwrite(
                path, (values * (2**bit_depth - 1 if bit_depth > 10 else 1)).astype("f4")
            )
        case ".jp2":
            path.write_bytes(imagecodecs.jpeg2k_encode(color, level=0))
        case ".ppm":
            path.write_bytes(b"P6 16 16 65535\n" + color.astype(">u2").tobytes())
        case _:
            Image.fromarray(samples).save(path)
    return path


@pytest.mark.parametrize("suffix", ["dcm", "tif", "tiff", "png", "jp2", "ppm"])
@pytest.mark.parametrize("bit_depths", [(10, 16), (12, 16), (10, 10, 10, 16), (8, 12, 16)])
def test_fit_mixed_bit_depths_keep_relative_brightness(tmp_path, suffix, bit_depths):
    exposures = np.linspace(0.6, 1, 12)
    paths = [
        write_image(
            tmp_path / f"{index}.{suffix}", RAMP * exposure, bit_depths[index % len(bit_depths)]
        )
        for index, exposure in enumerate(exposures)
    ]
    np.testing.assert_allclose(decode_files(paths).max((1, 2, 3)), exposures, atol=0.02)


def count_correct_windows(magnitudes, expected_bounds):
    """Counts the images of an undeclared depth whose window ends at `expected_bounds`."""
    ranges = np.stack([0 * magnitudes, magnitudes], 1)
    windows = fit_depth_windows(np.full(len(ranges), 16), ranges, lambda _: (0, 2**16))
    upper_bounds = [select_window(windows, 16, magnitude)[1] for magnitude in magnitudes]
    return np.sum(np.equal(upper_bounds, expected_bounds))


@pytest.mark.parametrize("bit_depth", [10, 12])
def test_fit_depth_windows_overlapping_exposures_separates_depths(bit_depth):
    rng, upper_bounds = np.random.default_rng(0), np.repeat([2**bit_depth, 2**16], 100)
    for _ in range(20):  # Only 16-bit images that fit in `bit_depth` bits are ambiguous.
        assert count_correct_windows(upper_bounds * rng.uniform(0.02, 1, 200), upper_bounds) >= 185


@pytest.mark.parametrize("sigma", [0.5, 1, 1.5])
def test_fit_depth_windows_skewed_exposures_keeps_one_window(sigma):
    rng = np.random.default_rng(0)
    for median in np.geomspace(500, 20_000, 20):
        magnitudes = (median * rng.lognormal(0, sigma, 200)).clip(0, 65535)
        assert count_correct_windows(magnitudes, 2**16) == 200


def test_fit_one_unit_at_two_declared_depths_shares_window(tmp_path):
    paths = [write_dicom(tmp_path / f"{n}.dcm", quantize_values(RAMP, 10), n) for n in (12, 16)]
    np.testing.assert_allclose(decode_files(paths)[..., 0], [RAMP, RAMP], atol=0.01)


@pytest.mark.parametrize(
    ("exposures", "window"),
    [(np.geomspace(0.004, 1, 12), None), ([0.001, 0.001, 0.9, 1], None), ([1 / 64, 1], "raw")],
)
def test_fit_exposures_of_one_depth_share_window(tmp_path, exposures, window):
    paths = [write_image(tmp_path / f"{i}.png", RAMP * e, 16) for i, e in enumerate(exposures)]
    np.testing.assert_allclose(decode_files(paths, window).max((1, 2, 3)), exposures, atol=0.01)


@pytest.mark.parametrize(("training_depth", "query_depth"), [(16, 10), (10, 16)])
def test_stored_input_spec_scales_unseen_bit_depth(tmp_path, training_depth, query_depth):
    input_spec = fit_files([write_image(tmp_path / "a.dcm", RAMP, training_depth)])
    restored = InputSpec.from_json(json.loads(json.dumps(dataclasses.asdict(input_spec))))
    assert repr(restored) == repr(input_spec)
    pixels = restored.decode(write_image(tmp_path / "b.dcm", RAMP / 2, query_depth), SIZE)
    np.testing.assert_allclose(pixels[..., 0] / 255, RAMP / 2, atol=0.01)


def test_thumbnail_after_cache_deletion_is_recomputed(tmp_path, monkeypatch):
    monkeypatch.setenv("RANKMATCH_CACHE", str(tmp_path / "cache"))  # Workers share the default.
    scan = FileScan([write_image(tmp_path / "a.png", RAMP, 16)], ImageSpec())
    expected = scan.get_thumbnail(0)
    shutil.rmtree(scan._cache.directory)
    assert expected.std() > 50
    np.testing.assert_array_equal(scan.get_thumbnail(0), expected)


def test_load_dataset_window_key_sets_window(tmp_path):
    paths = [write_image(tmp_path / f"{index}.png", RAMP, 12 + index) for index in range(5)]
    settings = {"data.window": "40,80"}
    decoding = load_dataset(settings, from_arrays(paths, np.arange(5.0))).fit_input_spec(
        np.arange(5)
    )
    assert decoding.window == (0, 80)
    assert decoding.decode(paths[0], SIZE)[0, 3, 0] == np.rint(
        quantize_values(RAMP, 12)[0, 3] * 255 / 80
    )

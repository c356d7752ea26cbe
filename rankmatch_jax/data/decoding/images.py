"""Decoding of images to upright sRGB, or to raw samples if they have more than 8 bits."""

from __future__ import annotations

import contextlib
import functools
import io
import warnings
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin, UnidentifiedImageError

from rankmatch_jax.data.decoding import dicom, tiff
from rankmatch_jax.data.decoding.raw_image import (
    RawImage,
    Window,
    check_pixel_count,
    get_bit_depth,
    normalize_alpha,
)
from rankmatch_jax.data.decoding.sources import ImageSource

_IMAGECODECS_DECODERS = {"PNG": "png_decode", "TIFF": "tiff_decode", "JPEG2000": "jpeg2k_decode"}
# The `Image.Transpose` value for each EXIF orientation.
_EXIF_TRANSPOSES = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}
# A gray that differs from the black or white backgrounds of most images.
_PADDING_COLOR = (114, 114, 114)

ResizeMode = Literal["stretch", "pad", "crop"]
ReadableFile = Path | io.BytesIO
OpenedImage = Image.Image | RawImage  # 8-bit RGB, or samples that need a window.


@functools.lru_cache(maxsize=16)
def _make_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform:
    return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")


def _get_orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif()[ExifTags.Base.Orientation])
    except Exception:  # The tag is absent, or the EXIF block is corrupt.
        return 1


def _apply_exif_orientation(image: Image.Image) -> Image.Image:
    image.load()
    method = _EXIF_TRANSPOSES.get(_get_orientation(image))
    return image if method is None else image.transpose(Image.Transpose(method))


def _convert_to_srgb(image: Image.Image) -> OpenedImage:
    """Returns `image` as upright sRGB, with transparency composited over white."""
    profile, image = image.info.get("icc_profile"), _apply_exif_orientation(image)
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)[..., None]
        return RawImage(values=values, bit_depth=get_bit_depth(values.dtype))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    # Bytes 16 to 20 of a profile name its color space; viewers ignore one that does not match.
    if profile and image.mode in ("RGB", "CMYK") and profile[16:20].strip() == image.mode.encode():
        with contextlib.suppress(OSError, ImageCms.PyCMSError):
            return _make_srgb_transform(profile, image.mode).apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _open_array(pixels: np.ndarray) -> OpenedImage:
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.ndim != 3 or pixels.shape[2] > 4 or pixels.dtype.kind not in "iuf":
        raise ValueError(f"it is {pixels.dtype} of shape {pixels.shape}; expected one image")
    if pixels.dtype == np.uint8:
        return _convert_to_srgb(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))
    values = pixels[..., : 3 if pixels.shape[2] > 2 else 1]
    return RawImage(values=values, bit_depth=get_bit_depth(values.dtype))


def _read_dicom_version_1(path: Path) -> np.ndarray:
    import pydicom

    scan = pydicom.dcmread(path)
    if int(scan.get("NumberOfFrames") or 1) > 1:
        raise ValueError(f"it has {scan.NumberOfFrames} frames; expected one")
    pixels = scan.pixel_array
    if scan.PhotometricInterpretation == "PALETTE COLOR":
        return pydicom.pixels.apply_color_lut(pixels, scan)
    if scan.PhotometricInterpretation == "MONOCHROME1":  # Its lowest value is white.
        pixels = 2**scan.BitsStored - 1 - pixels
    return pydicom.pixels.apply_modality_lut(pixels, scan)


def _read_high_bit_depth(file: ReadableFile, format_name: str) -> np.ndarray:
    """Decodes with imagecodecs, since Pillow truncates 16-bit color and rejects float color."""
    import imagecodecs

    return getattr(imagecodecs, _IMAGECODECS_DECODERS[format_name])(_read_bytes(file))


@functools.cache
def _configure_pillow() -> None:
    PngImagePlugin.MAX_TEXT_CHUNK = max(
        PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY
    )
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")


def _open_with_pillow(file: ReadableFile) -> Image.Image:
    """Identifies the format by content. The HEIF plugin is last, since it also accepts AVIF."""
    _configure_pillow()
    with contextlib.suppress(UnidentifiedImageError):
        return Image.open(file)
    if _read_bytes(file, 8)[4:] == b"ftyp":
        try:
            import pi_heif
        except ImportError:
            raise ValueError("it is a HEIF file, which needs: pip install pi-heif") from None
        pi_heif.register_heif_opener()
    return Image.open(file)


def _read_bytes(file: ReadableFile, count: int = -1) -> bytes:
    """Returns the first `count` bytes of `file`, or all of them for -1."""
    with file.open("rb") if isinstance(file, Path) else io.BytesIO(file.getvalue()) as stream:
        return stream.read(count)


def _make_readable(content: Path | bytes, allow_truncated: bool) -> ReadableFile:
    if isinstance(content, Path) and allow_truncated:
        content = content.read_bytes() + b"\xff\xd9"  # The JPEG decoder fills in up to this marker.
    return io.BytesIO(content) if isinstance(content, bytes) else content


def _has_16_bit_color(image: Any) -> bool:
    return image.mode in ("RGB", "RGBA") and ";16" in str([tile.args for tile in image.tile[:1]])


def _decode_with_pillow(image: Image.Image, size: int) -> OpenedImage:
    image.info["stored_size"] = image.size
    image.draft(image.mode, (size, size))
    return _convert_to_srgb(image)


def open_version_1(source: ImageSource, size: int, allow_truncated: bool = False) -> OpenedImage:
    """Implements `open_image` for `ImageSpec.version` 1. Stored runs rely on its results."""
    content = source.read() if hasattr(source, "read") else source
    if isinstance(content, np.ndarray):
        return _open_array(content)
    suffix = content.suffix.lower() if isinstance(content, Path) else ""
    if isinstance(content, Path) and suffix in (".dcm", ".dicom"):
        return _open_array(_read_dicom_version_1(content))
    file = _make_readable(content, allow_truncated)
    try:
        image = _open_with_pillow(file)
    except UnidentifiedImageError:
        if suffix in (".tif", ".tiff"):
            return _open_array(_read_high_bit_depth(file, "TIFF"))
        raise ValueError("it is not an image") from None
    with image:
        check_pixel_count(*image.size)
        if image.format == "TIFF" and (page_count := getattr(image, "n_frames", 1)) > 1:
            first_size = image.size
            image.seek(1)
            if image.size == first_size:  # A smaller page is only a preview.
                raise ValueError(f"it is a stack of {page_count} pages; expected one image")
            image.seek(0)
        if image.format in ("PNG", "TIFF") and _has_16_bit_color(image):
            return _open_array(_read_high_bit_depth(file, image.format))
        return _decode_with_pillow(image, size)


def _orient_samples(samples: np.ndarray, orientation: Any) -> np.ndarray:
    """Applies an EXIF `orientation` to `[height, width, channels]` samples."""
    samples = samples.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else samples
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    return samples[::row_step, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _orient_and_convert(
    raw: RawImage, orientation: Any = 1, icc_profile: bytes | None = None
) -> OpenedImage:
    """Orients `raw`, and converts unsigned samples of at most 8 bits to sRGB."""
    raw = raw._replace(
        values=_orient_samples(raw.values, orientation),
        alpha=None if raw.alpha is None else _orient_samples(raw.alpha, orientation),
    )
    if raw.values.dtype != np.uint8:
        return raw
    image = apply_window(raw, (0, 2**raw.bit_depth - 1))
    image.info["icc_profile"] = icc_profile
    return _convert_to_srgb(image)


def _convert_array(pixels: np.ndarray, orientation: Any = 1) -> OpenedImage:
    """Converts a decoder's samples, where a second or fourth channel is alpha."""
    opened = _open_array(pixels)
    if not isinstance(opened, RawImage):
        return opened
    if pixels.shape[2:] in ((2,), (4,)):
        opened = opened._replace(alpha=normalize_alpha(pixels[..., -1:], opened.bit_depth))
    return _orient_and_convert(opened, orientation)


def _read_high_bit_depth_color(image: Any, file: ReadableFile) -> np.ndarray | None:
    """Returns the samples of a color image of more than 8 bits, which Pillow would truncate."""
    if image.format == "PNG" and _has_16_bit_color(image):
        return _read_high_bit_depth(file, "PNG")
    if image.format == "JPEG2000" and image.mode in ("RGB", "RGBA"):
        samples = _read_high_bit_depth(file, "JPEG2000")
        return None if samples.dtype == np.uint8 else samples
    if image.format == "PPM" and image.mode == "RGB":
        codec, _, offset, arguments = image.tile[0]
        if codec == "ppm" and arguments[-1] > 255:
            count = 3 * image.width * image.height
            samples = np.frombuffer(_read_bytes(file), ">u2", count, offset)
            scaled = np.rint(samples * (65535 / arguments[-1])).clip(0, 65535).astype(np.uint16)
            return scaled.reshape(image.height, image.width, 3)
    return None


def open_image(
    source: ImageSource,
    size: int,
    allow_truncated: bool = False,
    window: Window | None = None,
    use_voi: bool = True,
) -> OpenedImage:
    """Opens an image, whose format is identified by its content.

    Args:
      source: a file, an array or a record.
      size: a larger JPEG is decoded at a reduced size of at least this many pixels per side.
      allow_truncated: whether to accept a JPEG file that ends early.
      window: the modality values that become black and white in a DICOM file.
      use_voi: whether to apply a DICOM file's own VOI window or LUT.

    Returns:
      An upright 8-bit sRGB image, or upright samples that still need a window.
    """
    content = source.read() if hasattr(source, "read") else source
    if isinstance(content, np.ndarray):
        return _open_array(content)
    file = _make_readable(content, allow_truncated)
    header = _read_bytes(file, dicom.SIGNATURE_OFFSET + len(dicom.SIGNATURE))
    if header[dicom.SIGNATURE_OFFSET :] == dicom.SIGNATURE:
        return _orient_and_convert(dicom.read_dicom(file, window, use_voi))
    if header.startswith(tiff.SIGNATURES) and (page := tiff.read_tiff(file)):
        return _orient_and_convert(page.image, page.orientation, page.icc_profile)
    try:
        image = _open_with_pillow(file)
    except UnidentifiedImageError:
        raise ValueError("it is not an image") from None
    with image:
        check_pixel_count(*image.size)
        if (samples := _read_high_bit_depth_color(image, file)) is not None:
            return _convert_array(samples, _get_orientation(image))
        return _decode_with_pillow(image, size)


def resize_image(image: Image.Image, height: int, width: int, mode: ResizeMode) -> Image.Image:
    """Resizes bicubically. The modes "pad" and "crop" keep the aspect ratio and the center.

    Args:
      image: An RGB image.
      height: The height of the result, in pixels.
      width: The width of the result, in pixels.
      mode: "stretch", "pad" or "crop".
    """
    if mode == "stretch":
        return image.resize((width, height), Image.Resampling.BICUBIC)
    if mode == "crop":
        return ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
    scale = min(width / image.width, height / image.height)  # `ImageOps.pad` can round a side to 0.
    inner_width, inner_height = (max(round(scale * side), 1) for side in image.size)
    resized = image.resize((inner_width, inner_height), Image.Resampling.BICUBIC)
    padded = Image.new("RGB", (width, height), _PADDING_COLOR)
    padded.paste(resized, ((width - inner_width) // 2, (height - inner_height) // 2))
    return padded


def get_stored_size(opened: OpenedImage) -> tuple[int, int]:
    """Returns the longer and the shorter side of the image at its stored resolution."""
    if isinstance(opened, RawImage):
        sides = opened.values.shape[:2]
    else:
        sides = opened.info.get("stored_size", opened.size)
    return max(sides), min(sides)


def compute_value_range(values: np.ndarray) -> Window:
    """Returns the range of `values`, ignoring 0.05% per side, such as dead pixels."""
    sample = values.reshape(-1)[:: values.size // 2**18 + 1]
    sample = sample[np.isfinite(sample)]
    low, high = np.quantile(sample, (0.0005, 0.9995)) if len(sample) else (0, 0)
    return float(low), float(high)


def convert_to_uint8(values: np.ndarray, window: Window) -> np.ndarray:
    """Maps `window` linearly to 0..255, clipping other values; NaN becomes 0."""
    scaled = (np.nan_to_num(values, nan=window[0]) - np.float64(window[0])) * 255
    return (scaled / ((window[1] - window[0]) or 1)).round().clip(0, 255).astype(np.uint8)


def apply_window(raw: RawImage, window: Window) -> Image.Image:
    """Returns `raw` as 8-bit RGB, with `window` as 0 to 255 and transparency over white."""
    is_8_bit = raw.values.dtype == np.uint8 and window == (0, 255)
    pixels = raw.values if is_8_bit else convert_to_uint8(raw.values, window)
    if raw.alpha is not None:
        pixels = np.rint(255 - raw.alpha * (255 - pixels)).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).convert("RGB")

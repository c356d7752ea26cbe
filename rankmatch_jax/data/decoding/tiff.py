"""Decoding of TIFF files in any layout and bit depth."""

import io
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rankmatch_jax.data.decoding.raw_image import (
    FLOAT_DEPTH,
    RawImage,
    check_pixel_count,
    get_full_scale,
    invert_values,
    mask_unused_bits,
    normalize_alpha,
)

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_ORIENTATION_TAG, _ICC_PROFILE_TAG = 274, 34675


class TiffImage(NamedTuple):
    """The samples as stored, the EXIF orientation, and the ICC profile if there is one."""

    image: RawImage
    orientation: int
    icc_profile: bytes | None


def _select_page(pages: Any) -> Any:
    """Returns the largest page; the smaller ones are previews."""
    pages = [page for page in pages if not page.is_mask]
    if not pages:
        raise ValueError("it is a truncated or empty TIFF file")
    areas = [page.imagewidth * page.imagelength for page in pages]
    largest = pages[areas.index(max(areas))]
    if (page_count := areas.count(max(areas)) * largest.imagedepth) > 1:
        raise ValueError(f"it is a stack of {page_count} pages; expected one image")
    return largest


def _requires_pillow(page: Any) -> bool:
    """Returns whether Pillow has a decompressor or a color conversion that tifffile lacks."""
    from tifffile import COMPRESSION, PHOTOMETRIC, TIFF

    if page.compression not in TIFF.DECOMPRESSORS or page.compression == COMPRESSION.OJPEG:
        return True
    if page.photometric == PHOTOMETRIC.SEPARATED:
        return page.bitspersample == 8 and page.samplesperpixel == 4
    return page.photometric > PHOTOMETRIC.PALETTE or isinstance(page.bitspersample, tuple)


def _decode_24_bit_integers(page: Any) -> np.ndarray:
    """`page.asarray` for 24 bits, whose byte order tifffile ignores: reads them as 3 bytes."""
    if page.predictor != 1:
        raise ValueError(f"its 24-bit samples use predictor {page.predictor}; expected none")
    shape = page.shaped
    page.bitspersample, page.shaped = 8, (*shape[:-1], 3 * shape[-1])
    page.dtype = page._dtype = np.dtype(np.uint8)
    shifts = np.array([0, 8, 16] if page.parent.byteorder == "<" else [16, 8, 0], np.uint32)
    sample_bytes = page.asarray(squeeze=False, maxworkers=1).reshape(*shape, 3)
    return (sample_bytes << shifts).sum(-1, dtype=np.uint32)


def _decode_page(page: Any) -> np.ndarray:
    """Returns the `[height, width, channels]` samples of `page`."""
    from tifffile import SAMPLEFORMAT

    bit_depth = page.bitspersample
    is_signed = page.sampleformat == SAMPLEFORMAT.INT
    if is_signed and page.dtype is None and bit_depth < 32:
        # tifffile unpacks only unsigned samples at depths other than 8, 16, 32 and 64.
        page.sampleformat = SAMPLEFORMAT.UINT
        page.dtype = page._dtype = np.min_scalar_type(2**bit_depth - 1)
    if page.dtype is None or page.dtype.kind not in "biuf":
        raise ValueError(f"its {bit_depth}-bit sample format {page.sampleformat} is unsupported")
    if bit_depth == 24 and page.dtype.kind == "u":
        stored = _decode_24_bit_integers(page)
    else:
        stored = page.asarray(squeeze=False, maxworkers=1)
    # The unsqueezed axes are planar sample, depth, height, width and interleaved sample.
    values = np.moveaxis(stored[:, 0], 0, 2).reshape(page.imagelength, page.imagewidth, -1)
    values = values.astype(np.uint8) if values.dtype == bool else values
    return mask_unused_bits(values.view(f"i{values.itemsize}"), bit_depth) if is_signed else values


def _read_samples(page: Any) -> RawImage:
    from tifffile import EXTRASAMPLE, PHOTOMETRIC

    is_cmyk = page.photometric == PHOTOMETRIC.SEPARATED
    if page.samplesperpixel > 4 + is_cmyk:
        raise ValueError(f"it has {page.samplesperpixel} channels; expected at most 4")
    declared_depth = page.bitspersample
    values = _decode_page(page)
    bit_depth = FLOAT_DEPTH if values.dtype.kind == "f" else declared_depth

    alpha = None
    for channel, role in enumerate(page.extrasamples, values.shape[2] - len(page.extrasamples)):
        if role != EXTRASAMPLE.UNSPECIFIED:
            alpha = normalize_alpha(values[..., channel, None], bit_depth)
            values = values[..., :channel]
            if role == EXTRASAMPLE.ASSOCALPHA:
                full_scale = get_full_scale(values.dtype, bit_depth) if bit_depth else np.inf
                straight = values / np.where(alpha > 0, alpha, 1).astype(np.float64)
                values = np.minimum(straight, full_scale).astype(values.dtype)
            break

    if page.photometric == PHOTOMETRIC.PALETTE:
        # The specification has 16-bit entries, but some writers store 8-bit ones.
        palette = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
        return RawImage(values=palette.astype(np.uint8)[values[..., 0]], bit_depth=8, alpha=alpha)
    if is_cmyk:
        light = invert_values(values, bit_depth)
        black_factor = normalize_alpha(light[..., 3:4], bit_depth)
        values = (light[..., :3] * black_factor).astype(values.dtype)
    elif page.photometric == PHOTOMETRIC.MINISWHITE:
        values = invert_values(values, bit_depth)
    values = values[..., : 3 if values.shape[2] > 2 else 1]
    return RawImage(values=values, bit_depth=bit_depth, alpha=alpha)


def read_tiff(source: Path | io.BytesIO) -> TiffImage | None:
    """Reads the one full-size image of a TIFF file.

    Args:
      source: the file or its content.

    Returns:
      The image, or None if Pillow has to decode it, as for 8-bit CMYK, YCbCr and CIELAB.

    Raises:
      ValueError: the file is corrupt or too large, or holds a stack of images.
    """
    import tifffile

    with tifffile.TiffFile(source) as file:
        page = _select_page(file.pages)
        check_pixel_count(page.imagewidth, page.imagelength)
        if _requires_pillow(page):
            return None
        return TiffImage(
            image=_read_samples(page),
            orientation=page.tags.valueof(_ORIENTATION_TAG, 1),
            icc_profile=page.tags.valueof(_ICC_PROFILE_TAG),
        )

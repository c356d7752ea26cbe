"""DICOM's grayscale pipeline: modality LUT, VOI window or LUT, polarity and padding.

The formulas are those of DICOM PS3.3, sections C.7.5.1.1.2, C.11.1 and C.11.2.
"""

import contextlib
import io
from pathlib import Path
from typing import Any

import numpy as np

from rankmatch_jax.data.decoding.raw_image import (
    FLOAT_DEPTH,
    RawImage,
    Window,
    check_pixel_count,
    get_bit_depth,
    invert_values,
    mask_unused_bits,
)

SIGNATURE, SIGNATURE_OFFSET = b"DICM", 128


def _decode_jpeg(scan: Any) -> np.ndarray | None:
    """Decodes JPEG Lossless, JPEG-LS and 12-bit JPEG; returns None for any other encoding."""
    import imagecodecs
    from pydicom import encaps, pixels, uid

    syntax = scan.file_meta.TransferSyntaxUID
    is_12_bit = syntax == uid.JPEGExtended12Bit and scan.BitsStored > 8
    if syntax in uid.JPEGLSTransferSyntaxes:
        decoder = imagecodecs.jpegls_decode
    elif syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1) or is_12_bit:
        decoder = imagecodecs.jpeg_decode
    else:
        return None
    values = decoder(next(encaps.generate_frames(scan.PixelData, number_of_frames=1)))
    if scan.PhotometricInterpretation.startswith("YBR_FULL") and values.dtype == np.uint8:
        return pixels.convert_color_space(values, "YBR_FULL", "RGB")
    # The codecs always return unsigned samples.
    values = values.view(f"i{values.itemsize}") if scan.PixelRepresentation else values
    return mask_unused_bits(values, scan.BitsStored)


def _copy_functional_groups(scan: Any) -> None:
    """Copies the rescale and VOI attributes of an enhanced DICOM file to its top level."""
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in scan.get(groups) or ():
            for macro in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                for attributes in group.get(macro) or ():
                    scan.update(attributes)


def _get_number(scan: Any, keyword: str, default: float = np.nan) -> float:
    """Returns an attribute's first value, or `default` if it is absent, empty or malformed."""
    try:
        return float(np.ravel(scan.get(keyword))[0])
    except (TypeError, ValueError, IndexError):
        return default


def _find_padding(scan: Any, stored: np.ndarray) -> np.ndarray:
    limits = [_get_number(scan, "PixelPaddingValue")]
    limits.append(_get_number(scan, "PixelPaddingRangeLimit", limits[0]))
    if stored.dtype.kind == "i":  # A negative value may be encoded with the unsigned VR.
        limits = [limit - 2**16 if limit >= 2**15 else limit for limit in limits]
    return (stored >= np.min(limits)) & (stored <= np.max(limits))


def _apply_lut(values: np.ndarray, scan: Any, lut: Any) -> tuple[np.ndarray, int]:
    """Returns the entries of `lut` for `values`, and the bit depth of the entries."""
    entry_count, first_input, bit_depth = lut.LUTDescriptor
    entries = lut.LUTData
    if isinstance(entries, bytes):
        byte_order = "<" if scan.file_meta.TransferSyntaxUID.is_little_endian else ">"
        is_packed = len(entries) < 2 * (entry_count or 2**16)
        entries = np.frombuffer(entries, "u1" if is_packed else f"{byte_order}u2")
    entries = np.asarray(entries, np.uint16).reshape(-1)[: entry_count or 2**16]
    indices = (np.rint(values.astype(np.float64)) - first_input).clip(0, len(entries) - 1)
    return entries[indices.astype(np.intp)], max(bit_depth, int(entries.max()).bit_length())


def _apply_voi(values: np.ndarray, scan: Any) -> np.ndarray | None:
    """Maps modality values to 0..1 by the first valid window or VOI LUT; None if there is none."""
    with contextlib.suppress(AttributeError, IndexError, TypeError, ValueError):
        entries, bit_depth = _apply_lut(values, scan, scan.VOILUTSequence[0])
        return entries / (2**bit_depth - 1)
    center, width = _get_number(scan, "WindowCenter"), _get_number(scan, "WindowWidth")
    if not (np.isfinite(center) and 0 < width < np.inf):
        return None
    function = str(scan.get("VOILUTFunction")).upper()
    if function == "SIGMOID":
        return (1 + np.tanh(2 * (values - center) / width)) / 2
    if function != "LINEAR_EXACT" and width > 1:
        center, width = center - 0.5, width - 1
    return (values - center) / width + 0.5


def _convert_grayscale(
    scan: Any, stored: np.ndarray, bit_depth: int, window: Window | None, use_voi: bool
) -> RawImage:
    padding = _find_padding(scan, stored)
    is_inverted = (
        scan.PhotometricInterpretation == "MONOCHROME1"
        or scan.get("PresentationLUTShape") == "INVERSE"
    )
    slope = _get_number(scan, "RescaleSlope", 1) or 1
    intercept = _get_number(scan, "RescaleIntercept", 0)
    if scan.get("ModalityLUTSequence"):
        stored, bit_depth = _apply_lut(stored, scan, scan.ModalityLUTSequence[0])
        slope, intercept = 1, 0

    values = stored * np.float64(slope) + intercept
    if window:
        brightness = (values - window[0]) / (window[1] - window[0])
    else:
        brightness = _apply_voi(values, scan) if use_voi else None
    if brightness is None and (slope, intercept, stored.dtype) == (1, 0, np.uint8):
        brightness = values / (2**bit_depth - 1)
    if brightness is not None:
        brightness = np.where(padding, 0, 1 - brightness if is_inverted else brightness)
        levels = np.rint(255 * np.nan_to_num(brightness).clip(0, 1)).astype(np.uint8)
        return RawImage(values=levels[..., None], bit_depth=8)

    if is_inverted:
        values = invert_values(stored, bit_depth) * np.float64(slope) + intercept
    values[padding] = np.nan
    # Physical units are comparable between files, whatever their bit depths.
    is_rescaled = (slope, intercept) != (1, 0) or scan.get("RescaleType") == "HU"
    is_rescaled |= scan.get("Modality") == "CT" and "RescaleSlope" in scan
    return RawImage(values=values[..., None], bit_depth=FLOAT_DEPTH if is_rescaled else bit_depth)


def read_dicom(source: Path | io.BytesIO, window: Window | None, use_voi: bool) -> RawImage:
    """Reads a single-frame DICOM file.

    Args:
      source: the file or its content.
      window: the modality values that become black and white. It overrides the file's VOI.
      use_voi: whether to apply the file's VOI LUT or window.

    Returns:
      uint8 display values if a window or VOI LUT applies, and otherwise the modality values.

    Raises:
      ValueError: the file has no pixels, too many pixels, or several frames.
    """
    import pydicom

    scan = pydicom.dcmread(source)
    if "Rows" not in scan:
        raise ValueError("it is a DICOM file without an image")
    if _get_number(scan, "NumberOfFrames") > 1:
        raise ValueError(f"it has {scan.NumberOfFrames} frames; expected one")
    check_pixel_count(scan.Columns, scan.Rows)
    stored = _decode_jpeg(scan)
    stored = scan.pixel_array if stored is None else stored
    stored = stored.astype(stored.dtype.newbyteorder("="), copy=False)
    if scan.PhotometricInterpretation == "PALETTE COLOR":
        colors = pydicom.pixels.apply_color_lut(stored, scan)[..., :3]
        # Entries of 16 bits may hold 8-bit colors.
        levels = colors >> (8 if colors.max() > 255 else 0)
        return RawImage(values=levels.astype(np.uint8), bit_depth=8)
    container_depth = get_bit_depth(stored.dtype)
    bit_depth = min(scan.get("BitsStored") or container_depth, container_depth)
    if stored.ndim == 3:
        return RawImage(values=stored, bit_depth=bit_depth)
    _copy_functional_groups(scan)
    return _convert_grayscale(scan, stored, bit_depth, window, use_voi)

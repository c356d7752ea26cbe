"""Decoding and resampling of NIfTI and FreeSurfer volumes."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from rankmatch_jax.data.decoding.raw_image import MAX_PIXELS
from rankmatch_jax.data.decoding.sources import ImageSource

_MILLIMETERS_PER_UNIT = {"meter": 1000.0, "micron": 0.001}


def open_volume(source: ImageSource) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns `[x, y, z]` voxels and their 3 x 3 affine in millimeters, or None for an array."""
    if not isinstance(source, Path):
        array = np.asarray(source)
        if array.shape[3:] != (1,):
            raise ValueError(f"it has shape {array.shape}; expected a volume [x, y, z, 1]")
        return array[..., 0], None

    import nibabel

    scan = nibabel.funcs.squeeze_image(nibabel.load(source))
    if len(scan.shape) != 3 or np.prod(scan.shape, dtype=float) > MAX_PIXELS:
        raise ValueError(
            f"it has shape {scan.shape}; expected one volume of at most {MAX_PIXELS:,} voxels"
        )
    unit = scan.header.get_xyzt_units()[0] if hasattr(scan.header, "get_xyzt_units") else "mm"
    affine = scan.affine[:3, :3] * _MILLIMETERS_PER_UNIT.get(unit, 1)
    return scan.get_fdata(dtype=np.float32), affine


def compute_extent(voxels: np.ndarray, affine: np.ndarray | None) -> np.ndarray:
    """Returns the size of a volume's bounding box along the right, anterior and superior axes."""
    return np.array(voxels.shape, float) if affine is None else np.abs(affine) @ voxels.shape


def resample_volume(
    voxels: np.ndarray, affine: np.ndarray | None, shape: tuple[int, ...], spacing: np.ndarray
) -> np.ndarray:
    """Resamples a volume trilinearly on a grid around its center.

    Args:
      voxels: `[x, y, z]` intensities from 0 to 255.
      affine: `[3, 3]` from voxel indices to millimeters; None stretches `voxels` to `shape`.
      shape: of the grid.
      spacing: `[3]`, of the grid, in millimeters.

    Returns:
      uint8 voxels of `shape`, whose axes point right, anterior and superior.
    """
    from scipy import ndimage

    grid_size = np.array(shape)
    to_index = (
        np.diag(voxels.shape / grid_size) if affine is None else np.linalg.inv(affine) * spacing
    )
    sigma = np.maximum(np.linalg.norm(to_index, axis=1) - 1, 0) / 2  # Antialiasing.
    offset = (np.array(voxels.shape) - 1) / 2 - to_index @ (grid_size - 1) / 2
    smoothed = ndimage.gaussian_filter(voxels.astype(np.float32), sigma)
    resampled = ndimage.affine_transform(smoothed, to_index, offset, shape, order=1)
    return resampled.round().clip(0, 255).astype(np.uint8)

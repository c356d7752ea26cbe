"""Finds duplicate images, also when they are resized, mirrored, rotated or re-encoded."""

from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image
from scipy import sparse, spatial

from rankmatch_jax.data.decoding.file_stats import THUMBNAIL_SIZE
from rankmatch_jax.data.file_scan import FileScan

CANDIDATE_COUNT = 5
# The largest RMS difference of two thumbnails, as a fraction of their contrast, and the largest
# difference of any pixel. Frames of one camera have one size, so equal sizes get tighter limits.
REENCODED_TOLERANCE, RESIZED_TOLERANCE = (0.04, 10), (0.1, 24)


def _apply_orientation(images: np.ndarray, orientation: int) -> np.ndarray:
    """Applies one of the 8 rotations and reflections of the last two axes; 0 is the identity."""
    mirrored = images[..., ::-1] if orientation >= 4 else images
    return np.rot90(mirrored, orientation % 4, axes=(-2, -1))


def _is_near_duplicate(scan: FileScan, indices: list[int], orientation: int) -> bool:
    """Returns whether the first of two files, in `orientation`, is a duplicate of the second."""
    first, second = stats = scan.file_stats[indices]
    range_difference = np.abs(first["value_range"] - second["value_range"]).max()
    color_difference = np.abs(first["mean_color"] - second["mean_color"]).max()
    if range_difference > 0.05 * np.ptp(first["value_range"]) or color_difference > 3:
        return False
    size = int(np.clip(stats["extent"][:, :2].min() / 2, 8, THUMBNAIL_SIZE))
    size = THUMBNAIL_SIZE if first["extent"][2] else size
    thumbnails = (Image.fromarray(scan.get_thumbnail(index)) for index in indices)
    pixels, other_pixels = (np.asarray(image.resize((size, size)), float) for image in thumbnails)
    pixels = _apply_orientation(pixels, orientation)
    extents = np.sort(stats["extent"]) if orientation else stats["extent"]
    max_rms, max_difference = REENCODED_TOLERANCE if np.array_equal(*extents) else RESIZED_TOLERANCE
    difference = np.abs(pixels - other_pixels)
    rms = np.sqrt(np.mean(difference**2))
    return rms <= max_rms * pixels.std() and difference.max() <= max_difference


def find_near_duplicates(scan: FileScan) -> Iterator[tuple[int, int]]:
    """Yields index pairs. Only the nearest neighbors by block means are compared in full."""
    index_by_digest = {d: index for index, d in enumerate(scan.digests) if index not in scan.errors}
    indices = np.array(list(index_by_digest.values()))
    if len(indices) < 2:
        return
    stats = scan.file_stats[indices]
    tree = spatial.KDTree(stats["block_means"])
    # A volume's thumbnail is not a projection, so it cannot be reoriented.
    is_volume = stats["extent"][:, 2].any()
    for orientation in range(1 if is_volume else 8):
        grids = _apply_orientation(stats["block_means"].reshape(-1, 4, 4), orientation)
        distances, neighbors = tree.query(
            grids.reshape(-1, 16), k=CANDIDATE_COUNT, eps=1, distance_upper_bound=12
        )
        is_close = distances <= 0.15 * stats["contrast"][:, None]
        pairs = np.array([np.nonzero(is_close)[0], neighbors[is_close]])
        if not orientation:
            pairs = np.unique(np.sort(pairs, axis=0), axis=1)
        for first, second in indices[pairs.T].tolist():
            if first != second and _is_near_duplicate(scan, [first, second], orientation):
                yield first, second


def label_connected_components(
    *columns: Sequence[object] | np.ndarray | None, pairs: Sequence[tuple[int, int]] = ()
) -> np.ndarray:
    """Labels the connected components of a graph over rows.

    Args:
      *columns: `[rows]` each, or None. Rows with an equal value other than "" are connected.
      pairs: further edges, as pairs of row indices.

    Returns:
      The component id of each row, `[rows]`.
    """
    present_columns = [column for column in columns if column is not None]
    edges = list(pairs)
    for column in present_columns:
        first_indices: dict[object, int] = {}
        edges += [(i, first_indices.setdefault(v, i)) for i, v in enumerate(column) if v != ""]
    endpoints, row_count = np.array(edges, int).reshape(-1, 2).T, len(present_columns[0])
    graph = sparse.coo_array((np.ones(len(edges), bool), tuple(endpoints)), (row_count, row_count))
    return sparse.csgraph.connected_components(graph, directed=False)[1]

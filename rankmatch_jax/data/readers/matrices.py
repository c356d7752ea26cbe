"""Reads matrices from `.mat`, `.npz` and `.npy` files."""

import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rankmatch_jax.utils.errors import UserError

SUFFIXES = (".mat", ".npz", ".npy")
FEATURE_KEYS, LABEL_KEYS = ("features",), ("labels", "label_distribution")


def _read_hdf5_matrix(container: Any) -> np.ndarray:
    """Reads MATLAB's format 7.3, which stores a dense matrix transposed and a sparse one as CSC."""
    import scipy.sparse

    if "MATLAB_sparse" not in container.attrs:
        return container[()].T
    column_starts = container["jc"][()]
    values, row_indices = (
        container[name][()] if name in container else np.empty(0, int) for name in ("data", "ir")
    )
    shape = int(container.attrs["MATLAB_sparse"]), len(column_starts) - 1
    return scipy.sparse.csc_array((values, row_indices, column_starts), shape).toarray()


def _read_arrays(path: Path, select_arrays: Callable[[Any], list[Any]]) -> list[Any]:
    if path.suffix.lower() == ".npy":
        return select_arrays({FEATURE_KEYS[0]: np.load(path)})
    if path.suffix.lower() == ".npz":
        with np.load(path) as archive:
            return select_arrays(archive)

    import h5py
    import scipy.io
    import scipy.sparse

    if h5py.is_hdf5(path):
        with h5py.File(path) as file:
            return [*map(_read_hdf5_matrix, select_arrays(file))]
    try:
        arrays = select_arrays(scipy.io.loadmat(path))
    except scipy.io.matlab.MatReadError as error:
        raise ValueError(error) from error
    return [array.toarray() if scipy.sparse.issparse(array) else array for array in arrays]


def read_matrices(path: Path, *name_groups: tuple[str, ...]) -> list[np.ndarray]:
    """Returns one matrix per tuple of alternative variable names."""

    def select_arrays(container: Any) -> list[Any]:
        variables, arrays = [name for name in container if not name.startswith(("__", "#"))], []
        for names in name_groups:
            if not (matches := [name for name in names if name in variables]):
                raise UserError(f"{path} has no '{names[0]}', only: {', '.join(variables)}.")
            arrays.append(container[matches[0]])
        return arrays

    try:
        return [np.atleast_1d(np.asarray(a, np.float64)) for a in _read_arrays(path, select_arrays)]
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is not a .mat or .npz file of numbers: {error}") from error

"""Exact Gaussian conditioning for target columns with missing cells, from one factorization.

With `P` the precision matrix of all rows and `m` a column's missing rows, the precision of its
observed rows is the Schur complement `P - P[:, m] inv(P[m, m]) P[m, :]`.
"""

import numpy as np

MIN_EIGENVALUE = 1e-12


def group_columns_by_missing_rows(targets: np.ndarray) -> list[tuple[list[int], np.ndarray]]:
    """Groups the columns of `[rows, columns]` targets that are NaN in the same rows.

    Returns:
      For each group, its column indices and the indices of its missing rows.
    """
    missing_mask, groups = np.isnan(targets).T, dict[bytes, list[int]]()
    for column, mask in enumerate(missing_mask):
        groups.setdefault(mask.tobytes(), []).append(column)
    return [(columns, np.flatnonzero(missing_mask[columns[0]])) for columns in groups.values()]


def compute_inverse_root(matrix: np.ndarray) -> tuple[np.ndarray, float]:
    """Returns `W` with `W @ W.T == inv(matrix)`, and the log determinant of the symmetric matrix.

    Eigenvalues are clipped at `MIN_EIGENVALUE`, since rounding can make the smallest negative.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    eigenvalues = np.maximum(eigenvalues, MIN_EIGENVALUE)
    return eigenvectors / np.sqrt(eigenvalues), float(np.log(eigenvalues).sum())

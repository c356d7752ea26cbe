"""Reads feature and label matrices from a `.mat` or `.npz` file."""

from pathlib import Path

from rankmatch_jax.data.config import DataConfig
from rankmatch_jax.data.dataset import Dataset
from rankmatch_jax.data.readers.arrays import build_dataset_from_columns, make_target_columns
from rankmatch_jax.data.readers.matrices import FEATURE_KEYS, LABEL_KEYS, read_matrices
from rankmatch_jax.data.readers.raw_inputs import read_inputs
from rankmatch_jax.utils.errors import UserError


def read_features(config: DataConfig) -> Dataset:
    """Reads `features`, `[rows, features]`, and `labels`, `[rows, targets]`, from `data.file`."""
    if config.file is None:
        raise UserError("data.file is not set; expected a .mat or .npz file.")
    path = Path(config.file)
    features, labels = read_matrices(path, FEATURE_KEYS, LABEL_KEYS)
    labels = labels.reshape(-1, 1) if labels.size == len(features) else labels
    if features.ndim != 2 or labels.ndim != 2 or len(features) != len(labels):
        raise UserError(
            f"{path} has features of shape {features.shape} and labels of shape {labels.shape};"
            " expected two matrices with equal row counts."
        )
    names = config.targets or [f"label_{index}" for index in range(labels.shape[1])]
    inputs, columns = read_inputs(features, "vector"), make_target_columns(labels, names)
    return build_dataset_from_columns(path.name, inputs, columns, config, column_by_role={})

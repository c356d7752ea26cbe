"""Implements `model.init`, which initializes a network from that of an earlier run."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from rankmatch_jax.config import schema
from rankmatch_jax.config.schema import Settings
from rankmatch_jax.data.validation import ValidatedDataset
from rankmatch_jax.models.network import NetworkModel
from rankmatch_jax.storage.run_directory import RunDirectory
from rankmatch_jax.utils.errors import UserError, format_names

_INHERITED_KEYS = (
    "model.backbone",
    "model.weights",
    "model.image_size",
    "model.resize",
    "model.hidden",
    "model.frozen_layers",
    "model.lora_rank",
    "model.teacher",
    "model.teacher_weights",
)


def inherit_model_settings(source_run: RunDirectory, settings: Settings) -> dict[str, Any]:
    """Adds the architecture of `source_run`, unless `settings` name a backbone or teacher."""
    if "model.backbone" in settings or "model.teacher" in settings:
        return dict(settings)
    inherited = {
        key: schema.parse_value(key, source_run.config.get(key)) for key in _INHERITED_KEYS
    }
    return {key: value for key, value in inherited.items() if value is not None} | dict(settings)


def load_network(source_run: RunDirectory, target_names: Sequence[str]) -> NetworkModel:
    """Loads the network of `source_run`, without its head if its targets are not `target_names`."""
    model = source_run.load_model()
    network = getattr(model, "student", model)
    if not isinstance(network, NetworkModel):
        raise UserError(f"model.init={source_run.path} is a run with no trained network.")
    if source_run.manifest.target_names == tuple(target_names):
        return network
    variables = {path: x for path, x in network.variables.items() if not path.startswith("head/")}
    return dataclasses.replace(network, variables=variables)


def check_no_test_leakage(
    source_run: RunDirectory, validated: ValidatedDataset, test_indices: np.ndarray
) -> None:
    """Raises a `UserError` if `source_run` was trained on the label of a test sample.

    Args:
      source_run: The run that `model.init` names.
      validated: The dataset of the new run.
      test_indices: The rows of its test set, `[test_rows]`.
    """
    dataset = validated.dataset
    is_labeled = source_run.find_labeled_inputs(dataset.ids, validated.list_content_digests())
    has_same_targets = source_run.manifest.target_names == tuple(dataset.target_names)
    labeled_ids = {r.id for r in source_run.rows if r.split == "labeled" and not r.input_digest}
    leaked_ids = [
        dataset.ids[index]
        for index in test_indices
        if (has_same_targets if dataset.ids[index] in labeled_ids else is_labeled[index])
    ]
    if leaked_ids:
        raise UserError(
            f"model.init={source_run.path} was trained on {len(leaked_ids)} of this run's test"
            f" samples, such as {format_names(leaked_ids, 3)}. To reuse its splits, set"
            f" data.split_file={source_run.path / 'splits.csv'}."
        )

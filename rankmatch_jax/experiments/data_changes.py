"""Compares the current data of a run with the data that it was trained and scored on."""

import collections
from typing import NamedTuple

import numpy as np

from rankmatch_jax.data.validation import ValidatedDataset
from rankmatch_jax.experiments import data_loading
from rankmatch_jax.storage.run_directory import RunDirectory
from rankmatch_jax.utils.errors import format_names


class DataChanges(NamedTuple):
    """A `message` for the user, and the ids whose input has been replaced or removed."""

    message: str
    replaced_ids: frozenset[str]


def find_data_changes(
    run: RunDirectory,
    validated: ValidatedDataset,
    stored_splits: np.ndarray,
    current_splits: np.ndarray,
) -> DataChanges | None:
    """Finds labeled samples that were edited, removed or added since the run was trained.

    Samples are compared by the digests of their inputs and targets, so reordered rows, renamed
    files and additional unlabeled samples are not changes.

    Args:
      run: The stored run.
      validated: Its current data.
      stored_splits: The split that each current row had in the run, `[rows]`.
      current_splits: The same, with splits for the rows that have been labeled since, `[rows]`.

    Returns:
      None if the labeled samples are unchanged.
    """
    dataset, digest = validated.dataset, data_loading.hash_dataset(validated, stored_splits)
    if run.matches_data(validated, stored_splits, digest):
        return None
    prefix = f"The data has changed since the run in {run.path} was trained"
    if not any(row.input_digest for row in run.rows):  # The run stores no per-row digests.
        return DataChanges(message=f"{prefix}.", replaced_ids=frozenset())

    indices = np.flatnonzero(np.isin(current_splits, data_loading.SPLITS_WITH_TARGETS))
    input_digests = data_loading.get_input_digests(validated)
    unmatched = collections.Counter(
        (input_digests[index], data_loading.hash_targets(dataset.targets[index]))
        for index in indices
    )
    stored_rows = [row for row in run.rows if row.split in data_loading.SPLITS_WITH_TARGETS]
    edited_ids = []
    for row in stored_rows:
        unmatched[row.input_digest, row.target_digest] -= 1
        if unmatched[row.input_digest, row.target_digest] < 0:
            edited_ids.append(row.id)
    details = []
    if edited_ids:
        details.append(f"edited or removed ({len(edited_ids):,}): {format_names(edited_ids, 3)}")
    if len(indices) > len(stored_rows):
        details.append(f"added: {len(indices) - len(stored_rows):,}")
    if not details:
        return None
    digest_by_id = dict(zip(dataset.ids, input_digests, strict=True))
    return DataChanges(
        message=f"{prefix}. Labeled samples {'; '.join(details)}.",
        replaced_ids=frozenset(
            row.id for row in stored_rows if digest_by_id.get(row.id) != row.input_digest
        ),
    )

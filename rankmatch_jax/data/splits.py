"""Assigns each sample to a split: labeled, unlabeled, validation, test or unused."""

import collections
import functools
import hashlib
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rankmatch_jax.data import classes
from rankmatch_jax.data.config import SplitConfig
from rankmatch_jax.data.dataset import Dataset, make_issues
from rankmatch_jax.data.duplicates import label_connected_components
from rankmatch_jax.utils.errors import DataIssue, UserError

SPLIT_NAMES = ("labeled", "unlabeled", "validation", "test")
DEVELOPMENT_FRACTION = 0.2
_GOLDEN_RATIO_CONJUGATE = (5**0.5 - 1) / 2
# Group numbers below these count as consecutive: bare ones, and those in names such as `exam007`.
_SERIAL_LIMIT, _SERIAL_LIMIT_WITH_AFFIX = 100, 1100

# Maps (candidate indices, training indices, label budget) to the indices to label.
Selector = Callable[[np.ndarray, np.ndarray, int], np.ndarray]


class SplitAssignment(NamedTuple):
    """The split of each row.

    Attributes:
      splits: `[rows]`, one of `SPLIT_NAMES` or "unused".
      group_ids: `[rows]`, equal for duplicates and for rows of one group.
      excluded: the rows that are unused to prevent leakage, with the reason.
    """

    splits: np.ndarray
    group_ids: np.ndarray
    excluded: Sequence[DataIssue] = ()

    def get_indices(self, *split_names: str) -> np.ndarray:
        """Returns the indices of the rows in any of `split_names`."""
        return np.flatnonzero(np.isin(self.splits, split_names))

    @property
    def counts(self) -> dict[str, int]:
        return {name: int(np.sum(self.splits == name)) for name in (*SPLIT_NAMES, "unused")}


def hash_to_unit_interval(keys: Sequence[str], salt: str = "") -> np.ndarray:
    """Returns a pseudorandom number from 0 to 1 per key, determined by that key and `salt`."""
    texts = (f"{salt}{key}".encode(errors="replace") for key in keys)
    hashes = b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in texts)
    return np.frombuffer(hashes, ">u8") / 2.0**64


@functools.cache
def _make_digit_permutation(position: int) -> list[int]:
    return np.argsort(hash_to_unit_interval([*"0123456789"], f"digit {position}")).tolist()


def _hash_group_number(number: int, offset: float) -> float:
    """Returns a value from 0 to 1 that spreads large group numbers evenly at any common spacing.

    Multiples of the golden ratio alone map spacings such as 55 or 1000 to nearly equal values.
    Here only the last two digits step by it. Each other digit shifts the decile by a permutation
    (tabulation hashing), so ten numbers that differ in one such digit take one decile each.
    """
    while number % 1000 == 0:
        number //= 1000
    high, low = divmod(number, 100)
    decile = int(10 * (offset + low * _GOLDEN_RATIO_CONJUGATE)) + sum(
        _make_digit_permutation(position)[int(digit)]
        for position, digit in enumerate(f"{high:07d}")
    )
    return (decile % 10 + hash_to_unit_interval([str(number)], str(offset))[0]) / 10


def _hash_group(group: str) -> float:
    """Returns a value from 0 to 1 for a group's name.

    With few groups, independent hashes give a test set of highly variable size. Numbered groups,
    such as `site1` to `site20`, therefore follow the golden-ratio low-discrepancy sequence.
    """
    if match := re.fullmatch(r"(.*?)(\d{1,9})(\D*)", group, re.S):
        affix, number = match[1] + match[3], int(match[2])
        offset = hash_to_unit_interval([affix])[0]
        if number < (_SERIAL_LIMIT_WITH_AFFIX if affix else _SERIAL_LIMIT):
            return (offset + number * _GOLDEN_RATIO_CONJUGATE) % 1
        return _hash_group_number(number, offset)
    return hash_to_unit_interval([group])[0]


def compute_split_hashes(keys: Sequence[str], groups: Sequence[str]) -> np.ndarray:
    """Returns the hash of each row's group, or of its key if its group is "".

    A row is in the test set if its hash is below the test fraction, whatever the other rows are.
    """
    group_hashes = {group: _hash_group(group) for group in set(groups) if group}
    return np.array(list(map(group_hashes.get, groups, hash_to_unit_interval(keys))), float)


def _get_label_budget(available_count: int, config: SplitConfig) -> int:
    if config.num_labeled is None:
        return round(config.labeled_fraction * available_count)
    if config.num_labeled > available_count:
        raise UserError(
            f"data.num_labeled is {config.num_labeled}, but the training set has only"
            f" {available_count} labeled samples."
        )
    return config.num_labeled


class _SplitBuilder:
    """A split assignment in progress. Every row starts as unlabeled; masks are `[rows]`."""

    def __init__(self, dataset: Dataset, duplicate_ids: np.ndarray) -> None:
        self.dataset, self.duplicate_ids = dataset, duplicate_ids
        self.keys = dataset.split_keys or dataset.ids
        self.splits = np.full(len(self.keys), "unlabeled", "U10")
        self.excluded: list[DataIssue] = []
        empty_column = [""] * len(self.keys)
        self.groups = dataset.groups or empty_column
        self.group_ids = label_connected_components(duplicate_ids, dataset.groups)
        self.component_ids_by_reason = {
            "a duplicate of it is held out": duplicate_ids,
            "its group is held out": label_connected_components(self.groups),
            "its directory has a held-out sample": label_connected_components(
                dataset.directory_groups or empty_column
            ),
        }

    @property
    def unassigned_mask(self) -> np.ndarray:
        return self.splits == "unlabeled"

    @property
    def trainable_mask(self) -> np.ndarray:
        return self.unassigned_mask & self.dataset.has_label

    def exclude_rows(self, mask: np.ndarray, reason: str) -> None:
        mask = mask & self.unassigned_mask
        self.excluded += make_issues(self.dataset.ids, mask, reason)
        self.splits[mask] = "unused"

    def hold_out_rows(self, mask: np.ndarray, split_name: str) -> None:
        """Assigns unassigned rows to `split_name`, and excludes the rows that would leak them."""
        mask = mask & self.unassigned_mask
        self.splits[mask] = split_name
        for reason, component_ids in self.component_ids_by_reason.items():
            self.exclude_rows(np.isin(component_ids, component_ids[mask]), reason)

    def select_groups(self, mask: np.ndarray, salt: str, start: float, stop: float) -> np.ndarray:
        """Sorts the groups in `mask` by lowest hash; selects those between two row fractions."""
        group_ids, min_hashes = self.group_ids, np.full(len(mask), np.inf)
        np.minimum.at(min_hashes, group_ids[mask], hash_to_unit_interval(self.keys, salt)[mask])
        row_hashes = min_hashes[group_ids]
        quantiles = np.searchsorted(np.sort(row_hashes[mask]), row_hashes) / mask.sum()
        return mask & (quantiles >= start) & (quantiles < stop)

    def release_rare_classes(self, is_held_out: np.ndarray, is_available: np.ndarray) -> np.ndarray:
        """Removes from a drawn set the rows of the classes that training would otherwise lack."""
        if not self.dataset.task.is_categorical:
            return is_held_out
        targets = self.dataset.targets
        return classes.release_rare_classes(targets, self.group_ids, is_available, is_held_out)

    def hold_out_fold(self, fold: int, fold_count: int) -> None:
        """Makes one cross-validation fold of the labeled rows the test set."""
        if fold_count < 2 or fold >= fold_count:
            raise UserError(
                f"data.folds is {fold_count} and data.fold is {fold}; expected data.folds >= 2 and"
                " 0 <= data.fold < data.folds."
            )
        start, stop = fold / fold_count, (fold + 1) / fold_count
        self.hold_out_rows(self.select_groups(self.dataset.has_label, "", start, stop), "test")
        if "test" not in self.splits:
            raise UserError(
                f"The test set of data.fold={fold} is empty: data.folds is {fold_count}; expected"
                " at most the number of groups of labeled samples."
            )

    def draw_test_set(self, mask: np.ndarray, fraction: float) -> np.ndarray:
        """Selects test rows from `mask` by hash, and excludes duplicates that cross the split."""
        ids, indices = self.dataset.ids, np.flatnonzero(mask).tolist()
        hashes = compute_split_hashes(self.keys, self.groups)
        group_sizes = collections.Counter(self.groups[index] for index in indices)
        max_group_size = max(2 * fraction, 0.4) * len(indices)
        hashes[[bool(group) and group_sizes[group] > max_group_size for group in self.groups]] = 1
        # Among duplicates, the one with the shortest id is probably the original.
        originals: dict[int, int] = {}
        for index in sorted(indices, key=lambda index: (len(ids[index]), ids[index])):
            originals.setdefault(self.duplicate_ids[index], index)
        min_hash = hashes[list(originals.values())].min()
        is_test = mask & (hashes <= min_hash if fraction <= min_hash < 1 else hashes < fraction)
        is_test = self.release_rare_classes(is_test, self.trainable_mask)
        original_indices = [originals.get(key, i) for i, key in enumerate(self.duplicate_ids)]
        crosses_split = mask & (is_test != is_test[original_indices])
        self.exclude_rows(crosses_split, "it is a duplicate of a sample in another split")
        return is_test

    def hold_out_declared(self, declared_splits: np.ndarray, test_fraction: float) -> None:
        """Holds out the declared test and validation rows; draws a test set if none is declared."""
        is_test = self.dataset.has_label & (declared_splits == "test")
        is_undeclared = self.trainable_mask & (declared_splits == "")
        if not is_test.any() and is_undeclared.any():
            is_test = self.draw_test_set(is_undeclared, test_fraction)
        self.hold_out_rows(is_test, "test")
        self.hold_out_rows(self.dataset.has_label & (declared_splits == "validation"), "validation")
        mask = np.isin(declared_splits, ("test", "validation")) & self.unassigned_mask
        self.excluded += make_issues(self.dataset.ids, mask, "it is held out, and has no label")
        self.hold_out_rows(mask, "unused")


def assign_splits(
    dataset: Dataset,
    duplicate_ids: np.ndarray,
    config: SplitConfig,
    seed: int,
    select: Selector | None = None,
) -> SplitAssignment:
    """Assigns each row to a split.

    The test set depends neither on `seed` nor on other rows, except that a rare class stays in
    training. The labeled rows are a prefix of a permutation, so a smaller label budget is a subset
    of a larger one. A row is unused if a duplicate of it, or a row of its group, is held out.

    Args:
      dataset: the rows, with any declared splits and groups.
      duplicate_ids: `[rows]`, equal for duplicates.
      config: the sizes of the splits.
      seed: determines the labeled and the validation rows.
      select: chooses the labeled rows, instead of the permutation's prefix.

    Returns:
      The split and the group id of each row.

    Raises:
      UserError: the data cannot satisfy `config`.
    """
    builder = _SplitBuilder(dataset, duplicate_ids)
    splits, row_count = builder.splits, len(builder.keys)
    declared_splits = np.array(dataset.splits or [""] * row_count)
    splits[declared_splits == "unused"] = "unused"
    if (repeats := dataset.repeat_indices) is not None:
        splits[(repeats >= 0) & (repeats != seed % (repeats.max() + 1))] = "unused"

    if config.folds:
        builder.hold_out_fold(config.fold, config.folds)
    elif config.test_fraction:
        builder.hold_out_declared(declared_splits, config.test_fraction)
    if not builder.trainable_mask.any():
        raise UserError("No labeled sample is left for training once the test set is held out.")
    if config.development:
        splits[splits == "test"] = "unused"
        mask = builder.select_groups(builder.trainable_mask, "development", 0, DEVELOPMENT_FRACTION)
        builder.hold_out_rows(mask, "test")

    indices = np.flatnonzero(builder.trainable_mask & (declared_splits != "unlabeled"))
    hashes = hash_to_unit_interval(builder.keys, f"seed {seed}")
    indices = indices[np.argsort(hashes[indices], kind="stable")]
    if dataset.task.is_categorical:
        indices = classes.prioritize_class_examples(dataset.targets, indices)
    budget = (
        len(indices) if "labeled" in declared_splits else _get_label_budget(len(indices), config)
    )
    if select and budget < len(indices):
        indices = select(indices, np.flatnonzero(builder.unassigned_mask), budget)
    else:
        indices = indices[:budget]
    is_labeled = np.isin(np.arange(row_count), indices)
    if config.validation_fraction and is_labeled.any():
        mask = builder.select_groups(
            is_labeled, f"validation {seed}", 0, config.validation_fraction
        )
        builder.hold_out_rows(builder.release_rare_classes(mask, is_labeled), "validation")
    splits[is_labeled & builder.trainable_mask] = "labeled"
    if (label_count := np.sum(splits == "labeled")) < 2:
        raise UserError(
            f"Too few labels: the training set has {label_count}; expected at least 2. Label more"
            " samples, or raise data.labeled_fraction or data.num_labeled."
        )
    return SplitAssignment(splits=splits, group_ids=builder.group_ids, excluded=builder.excluded)

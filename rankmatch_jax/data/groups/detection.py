"""Decides which columns and path parts are groups, from their names and the targets."""

import collections
import itertools
import re
from collections.abc import Sequence
from typing import Literal

import numpy as np
from scipy import sparse

from rankmatch_jax.data.config import DataConfig
from rankmatch_jax.data.dataset import Dataset, GroupRule
from rankmatch_jax.data.duplicates import label_connected_components
from rankmatch_jax.data.groups import group_rules
from rankmatch_jax.data.groups.candidates import (
    MAX_SMALL_GROUP_SIZE,
    Candidate,
    list_column_candidates,
    list_path_candidates,
)
from rankmatch_jax.data.tables.ambiguity import Interpretation, make_ambiguity_error
from rankmatch_jax.data.tables.table import normalize_name
from rankmatch_jax.metrics import compute_ranks
from rankmatch_jax.tasks import Task
from rankmatch_jax.utils.errors import UserError, format_names

MIN_GROUP_COUNT = 5
MIN_CATEGORY_COUNT = 8  # Fewer distinct categorical values are classes or cohorts.
PERMUTATION_COUNT, MAX_P_VALUE = 999, 0.002
MAX_AGREEMENT_ROWS, MAX_AGREEMENT_TARGETS = 2000, 16
MIN_CORRELATION, HIGH_CORRELATION = 0.3, 0.5

CandidateType = Literal["group", "ambiguous", "unrelated"]


def measure_agreement(group_ids: np.ndarray, targets: np.ndarray) -> tuple[float, float]:
    """Measures how much more the targets agree within groups than by chance.

    Args:
      group_ids: `[rows]` integer group ids.
      targets: `[rows, targets]`, NaN where unknown.

    Returns:
      The intraclass correlation of the targets' ranks, `1 - within-group variance / variance`, and
      its permutation p-value, which is 1 for a correlation below `MIN_CORRELATION`.
    """
    generator = np.random.default_rng(0)
    shuffled_ids = generator.permutation(group_ids.max() + 1)[group_ids]
    order = np.argsort(shuffled_ids, kind="stable")
    # A large set is sampled by group, with a cap that keeps a few large groups from filling it.
    sorted_ids = shuffled_ids[order]
    position = np.arange(len(order)) - np.searchsorted(sorted_ids, sorted_ids)
    order = order[position < 100][:MAX_AGREEMENT_ROWS]
    group_ids = np.unique(group_ids[order], return_inverse=True)[1]
    ranks = np.apply_along_axis(compute_ranks, 0, targets[order])
    ranks = np.nan_to_num(ranks - (np.sum(~np.isnan(ranks), axis=0) + 1) / 2)
    ranks = ranks[:, np.argsort(-ranks.var(0))[:MAX_AGREEMENT_TARGETS]]
    sizes, row_count, total_ss = np.bincount(group_ids), len(group_ids), np.sum(ranks**2)
    if len(sizes) == row_count or not total_ss:
        return 0.0, 1.0
    projection = sparse.csr_array((sizes[group_ids] ** -0.5, (group_ids, np.arange(row_count))))
    between_ss = np.sum((projection @ ranks) ** 2)
    correlation = 1 - (1 - between_ss / total_ss) * (row_count - 1) / (row_count - len(sizes))
    if correlation < MIN_CORRELATION:
        return correlation, 1.0
    exceed_count = sum(
        np.sum((projection @ generator.permutation(ranks)) ** 2) >= between_ss * (1 - 1e-9)
        for _ in range(PERMUTATION_COUNT)
    )
    return correlation, (exceed_count + 1) / (PERMUTATION_COUNT + 1)


def _compute_group_means(group_ids: np.ndarray, targets: np.ndarray) -> np.ndarray:
    sums = np.zeros((group_ids.max() + 1, targets.shape[1]))
    np.add.at(sums, group_ids, np.nan_to_num(targets))
    return sums / np.bincount(group_ids)[:, None]


def _encodes_target(keys: Sequence[str], targets: np.ndarray, task: Task) -> bool:
    """Returns whether the keys encode the target, like class directories or ages in file names."""
    unique_keys, group_ids = np.unique(keys, return_inverse=True)
    means = _compute_group_means(group_ids, targets)
    if not task.is_regression:
        return len(set(means.argmax(1))) > 0.8 * max(len(means), 0.8 * targets.shape[1])
    numbers = [re.search(r"\d+(\.\d+)?", key) for key in unique_keys]
    values = np.array([float(number[0]) if number else np.nan for number in numbers])
    if (np.mean(np.abs(values[group_ids, None] - np.abs(targets)) < 1, axis=0) > 0.9).any():
        return True
    return any(np.array_equal(np.sort(means[:, 0]), np.arange(len(means)) + i) for i in (0, 1))


def _is_covariate(keys: Sequence[str], targets: np.ndarray) -> bool:
    """Returns whether the keys are scattered integers with similar targets at adjacent values."""
    if not all(re.fullmatch(r"-?\d+", key) for key in set(keys)):
        return False
    if sum(1 for _ in itertools.groupby(keys)) == len(set(keys)):
        return False
    group_ids = np.unique(np.array(keys, float), return_inverse=True)[1]
    means = np.apply_along_axis(compute_ranks, 0, _compute_group_means(group_ids, targets))
    return bool(np.sum(np.diff(means, axis=0) ** 2) < np.sum((means - means.mean(0)) ** 2))


def _can_split(group_ids: np.ndarray) -> bool:
    """Returns whether there are enough groups, and none with most rows, to draw a test set."""
    sizes = np.unique(group_ids, return_counts=True)[1]
    return len(sizes) >= min(MIN_GROUP_COUNT, len(group_ids)) and 2 * sizes.max() <= len(group_ids)


def _has_small_groups(keys: Sequence[str]) -> bool:
    """Returns whether most samples share their key with a few others."""
    sizes = collections.Counter(filter(None, keys)).values()
    member_count = sum(size for size in sizes if 1 < size <= MAX_SMALL_GROUP_SIZE)
    return len(sizes) >= MIN_GROUP_COUNT and 2 * member_count >= len(keys)


def _classify_by_targets(
    candidate: Candidate, keys: Sequence[str], targets: np.ndarray, task: Task
) -> CandidateType:
    """Classifies a candidate with an inconclusive name, from the labeled `keys` and `targets`."""
    values = set(candidate.keys) - {""}
    is_small = _has_small_groups(candidate.keys)
    is_code = candidate.is_identifier and all(re.search(r"\d", value) for value in values)
    is_id_like = is_code or (is_small and candidate.rule.kind == "column")
    has_many_values = len(values) >= MIN_CATEGORY_COUNT
    if not (has_many_values or is_id_like) or _encodes_target(keys, targets, task):
        return "unrelated"
    if not candidate.is_identifier and _is_covariate(keys, targets):
        return "unrelated"
    correlation, p_value = measure_agreement(label_connected_components(keys), targets)
    is_significant = p_value <= MAX_P_VALUE
    is_high = is_significant and correlation >= HIGH_CORRELATION
    if candidate.is_feature:
        if is_high and candidate.is_identifier and len(values) >= MIN_GROUP_COUNT:
            return "group" if is_small or has_many_values else "unrelated"
        return "ambiguous" if is_high and is_small and len(values) >= 10 else "unrelated"
    if len(values) < MIN_GROUP_COUNT:
        return "ambiguous" if is_high else "unrelated"
    if is_high or (is_significant and is_small):
        return "group"
    # Keys such as `P07` are ids, whatever the size of their groups.
    is_serial = has_many_values and all(re.fullmatch(r"[a-z]\d+", value) for value in values)
    return "ambiguous" if candidate.is_identifier and (is_small or is_serial) else "unrelated"


def _classify_candidate(candidate: Candidate, dataset: Dataset) -> CandidateType:
    indices = [i for i in np.flatnonzero(dataset.has_label).tolist() if candidate.keys[i]]
    keys = [candidate.keys[index] for index in indices]
    counts = collections.Counter(filter(None, candidate.keys))
    is_unique = len(set(keys)) == len(keys)  # It can only attach unlabeled samples.
    if len(counts) < 3 or len(counts) == counts.total():
        return "unrelated"
    if is_unique and candidate.rule.kind == "pattern" and any(dataset.directory_groups or ()):
        return "unrelated"  # `directory_groups` already link those to their samples.
    if candidate.name_rank == 2:
        return "group" if len(counts) >= MIN_GROUP_COUNT else "ambiguous"
    if 2 * max(counts.values()) > len(candidate.keys):
        return "unrelated"
    if candidate.name_rank and _can_split(label_connected_components(candidate.keys)):
        return "group"
    if is_unique:
        is_id = candidate.is_identifier and _has_small_groups(candidate.keys)
        return "group" if is_id else "unrelated"
    return _classify_by_targets(candidate, keys, dataset.targets[indices], dataset.task)


def _make_ambiguity_error(candidate: Candidate) -> UserError:
    rule, values = candidate.rule, dict.fromkeys(filter(None, candidate.keys))
    key = "group_column" if rule.kind == "column" else "group_pattern"
    options: list[Interpretation] = [
        ("each group stays on one side of the split", {key: rule.value}),
        ("the samples are independent", {"group_column": "none"}),
    ]
    return make_ambiguity_error(
        f"Samples may be grouped by {rule.description}: {sum(map(bool, candidate.keys))} samples"
        f" share {len(values)} values ({format_names(values, 3)}).",
        options,
    )


def _list_configured_rules(dataset: Dataset, source: DataConfig) -> list[GroupRule]:
    rules = []
    name, pattern = source.group_column, source.group_pattern
    # A table's reader has already applied its group column.
    if name and normalize_name(name) != "none" and dataset.table_schema is None:
        rules.append(GroupRule(kind="column", value=name, description=f"column '{name}'"))
    if pattern:
        description = f"data.group_pattern={pattern}"
        rules.append(GroupRule(kind="user_pattern", value=pattern, description=description))
    return rules


def detect_group_rules(dataset: Dataset, source: DataConfig) -> list[GroupRule]:
    """Returns the rules that `source` sets, and those detected in columns and paths.

    If the dataset already has groups, further rules attach samples that have none. Only a column
    that names files, or a name such as `patient` in the absence of keys, may merge existing groups.

    Args:
      dataset: the samples, with the unlabeled ones.
      source: its `group_column="none"` disables detection.

    Returns:
      The rules for `apply_group_rules`, in order of priority.

    Raises:
      UserError: it is unclear whether a candidate is a group; the message has the flags.
    """
    rules = _list_configured_rules(dataset, source)
    if normalize_name(source.group_column or "") == "none":
        return rules
    groups = group_rules.apply_group_rules(dataset, rules, source).groups or [""] * len(dataset.ids)
    is_configured = bool(source.group_column or source.group_pattern)
    is_grouped, has_label = np.array(list(map(bool, groups))), dataset.has_label
    is_resolved = is_configured or 2 * is_grouped[has_label].sum() > has_label.sum()
    group_ids = label_connected_components(groups)

    paths = group_rules.list_relative_paths(dataset, group_rules.get_search_root(source))
    candidates = [*list_column_candidates(dataset), *list_path_candidates(paths)]
    candidates.sort(key=lambda c: (-c.name_rank, not c.is_identifier, len(set(c.keys))))
    file_rules = []
    for column in dataset.metadata:
        links = group_rules.find_file_links(dataset, column)
        merged_ids = label_connected_components(group_ids, pairs=links) if links else group_ids
        keeps_groups = len(set(merged_ids[has_label])) == len(set(group_ids[has_label]))
        if links and (keeps_groups or _can_split(merged_ids)):
            description = f"each row with the file that its column '{column.name}' names"
            file_rules.append(GroupRule(kind="file", value=column.name, description=description))
            group_ids = merged_ids
            is_grouped[np.ravel(links)] = True

    ambiguous = []
    for candidate in candidates:
        merged_ids = label_connected_components(group_ids, candidate.keys)
        if merged_ids.max() == group_ids.max():
            continue
        merges_groups = len(set(merged_ids[is_grouped])) < len(set(group_ids[is_grouped]))
        if is_resolved and merges_groups and (is_configured or candidate.name_rank < 2):
            continue
        candidate_type = _classify_candidate(candidate, dataset)
        only_attaches = is_resolved and not merges_groups
        if candidate_type == "ambiguous" and candidate.is_identifier and only_attaches:
            candidate_type = "group"
        if candidate_type == "group" and merges_groups and not _can_split(merged_ids):
            candidate_type = "ambiguous" if candidate.is_identifier else "unrelated"
        if candidate_type == "group":
            rules.append(candidate.rule)
            group_ids = merged_ids
            is_grouped |= np.array(list(map(bool, candidate.keys)))
            is_resolved |= candidate.name_rank > 0
        elif candidate_type == "ambiguous":
            ambiguous.append(candidate)
    if not is_resolved and "test" not in (dataset.splits or ()):
        for candidate in ambiguous:
            if label_connected_components(group_ids, candidate.keys).max() < group_ids.max():
                raise _make_ambiguity_error(candidate)
    return [*rules, *file_rules]

"""Decides whether numeric columns hold vote counts or a label distribution."""

import collections
import re
from collections.abc import Iterator, Sequence

import numpy as np

from rankmatch_jax.data.tables.column_inference import ID_WORDS, contains_word
from rankmatch_jax.data.tables.table import Column, get_names, stack_numbers, tokenize_name

NEVER_ZERO = "is never near zero"
_METADATA_WORDS = ID_WORDS | {"year", "age", "fold", "batch", "time", "seconds", "date", "size"}
_METADATA_WORDS |= {"total", "sum", "mean", "raters", "annotators"}
_METADATA_WORDS |= {"width", "height", "weight", "cm", "mm", "kg"}


def _has_equal_totals(values: np.ndarray) -> bool:
    """Returns whether all rows sum to one value, or each to 1 or 100 up to two-decimal rounding."""
    totals = values.sum(-1)
    tolerance = min(0.0051 * values.shape[1], 0.1)
    is_normalized = (np.abs(totals - 1) <= tolerance) | (np.abs(totals / 100 - 1) <= tolerance)
    return bool(is_normalized.all() or (len(values) > 1 and np.ptp(totals) <= 1e-6 * totals.max()))


def _select_voted_rows(values: np.ndarray) -> np.ndarray:
    """Returns the finite, non-negative rows with a positive sum, with NaN replaced by 0."""
    values = np.nan_to_num(values, posinf=-1, neginf=-1)
    return values[(values >= 0).all(-1) & (values.sum(-1) > 0)]


def find_non_vote_columns(values: np.ndarray, names: Sequence[str]) -> dict[str, str]:
    """Maps each column of `values`, `[rows, names]`, that cannot hold votes to the reason."""
    rows, reasons = _select_voted_rows(values), {}
    if not len(rows):
        return {}
    totals, has_equal_totals = rows.sum(-1), _has_equal_totals(rows)
    for name, votes in zip(names, rows.T, strict=True):
        is_count_name = name in ("", "#") or tokenize_name(name)[:1] == ["num"]
        if len(names) > 2 and np.allclose(2 * votes, totals):
            reasons[name] = "is the sum of the other columns"
        elif len(rows) > 4 and votes[0] > 0 and np.ptp(votes) == 0 and not np.allclose(totals, 1):
            reasons[name] = "is constant"
        elif has_equal_totals:
            continue
        elif is_count_name or contains_word(name, _METADATA_WORDS):
            reasons[name] = "is named like metadata"
        elif len(rows) > 4 and (np.diff(votes) == 1).all():
            reasons[name] = "is a row index"
        elif votes.min() > max(5, 0.05 * votes.max()):
            reasons[name] = NEVER_ZERO
        elif len(rows) > 4 and len(names) > 2 and np.ptp(totals - votes) == 0:
            reasons[name] = "is the only cause of unequal row totals"
    return reasons


def find_non_vote_reason(columns: Sequence[Column]) -> str | None:
    """Returns why numeric columns may not hold votes, or None if the evidence is that they do."""
    values = stack_numbers(columns)
    rows = _select_voted_rows(values)
    if 2 * len(rows) < np.sum(np.nan_to_num(values).any(-1)):
        return "most rows have a negative value"
    if reasons := find_non_vote_columns(values, get_names(columns)):
        return "; ".join(f"'{name}' {reason}" for name, reason in list(reasons.items())[:3])
    if not len(rows) or _has_equal_totals(rows):
        return None
    is_integer = (rows % 1 == 0).all(-1)
    if not is_integer.all() and not _has_equal_totals(rows[~is_integer]):
        return "the values are not integers, and the rows do not sum to 1 or 100"
    all_near_zero = len(columns) > 2 and (rows.min(0) < 0.02 * rows.max(0)).all()
    if not (rows == 0).any() and not all_near_zero:
        return "the row totals differ, and no value is zero"
    varying = rows[:, np.ptp(rows, axis=0) > 0]
    if len(rows) > 4 and varying.shape[1] > 1:
        correlations = np.corrcoef(varying.T)[np.triu_indices(varying.shape[1], 1)]
        if correlations.mean() > 0.5:
            return "the columns are positively correlated, as scores are"
    return None


def is_plausible_vote_column(column: Column, other_columns: Sequence[Column]) -> bool:
    """Returns whether `column` could hold the votes for one more class beside `other_columns`."""
    if column.parse_errors or column.is_empty or not other_columns:
        return False
    totals = np.nansum(stack_numbers(other_columns), axis=1)
    if (np.diff(column.numbers) >= 0).all() or np.nanmax(column.numbers) > totals.max():
        return False
    if len(other_columns) > 1 and np.ptp(totals) == 0:
        return False
    return find_non_vote_reason([column, *other_columns]) is None


def find_vote_blocks(columns: Sequence[Column]) -> Iterator[list[str]]:
    """Yields adjacent columns that may hold votes, longest first, then numbered series: `c1,c2`."""
    names = get_names(columns[:100])
    values = np.stack([column.numbers[:200] for column in columns[:100]], axis=1)
    is_used = np.zeros(len(names), bool)
    for size in range(len(names), 1, -1):
        for start in range(len(names) - size + 1):
            span = slice(start, start + size)
            block = _select_voted_rows(values[:, span])
            if is_used[span].any() or not len(block):
                continue
            if _has_equal_totals(block) and not find_non_vote_columns(block, names[span]):
                is_used[span] = True
                yield names[span]
    names_by_stem = collections.defaultdict(list)
    for name in names:
        names_by_stem[re.sub(r"\d+$", "", name)].append(name)
    yield from (series for stem, series in names_by_stem.items() if stem and len(series) > 2)

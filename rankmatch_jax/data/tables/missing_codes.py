"""Detects sentinel values, such as -1, 9 or -999, that encode a missing value."""

import re
from collections.abc import Sequence

import numpy as np

from rankmatch_jax.data.tables import column_inference
from rankmatch_jax.data.tables.ambiguity import make_ambiguity_error
from rankmatch_jax.data.tables.table import Column, format_cell_number, stack_numbers
from rankmatch_jax.data.tables.table_schema import TargetFormat
from rankmatch_jax.utils.errors import format_names

_MISSING_CODE = re.compile(r"-\d+|9+[78]?|8+|7+|255")


def _find_extreme_codes(numbers: np.ndarray) -> list[float]:
    """Returns the minimum or maximum if it recurs, is isolated and looks like a code."""
    values, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
    if len(values) < 5:
        return []
    if values[0] <= -1 and values[0] % 1 == 0 and counts[0] > 1 and values[1] >= 0:
        return [values[0]]
    for index, neighbor_index in ((0, 1), (-1, -2)):
        is_isolated = abs(values[index]) > 3 * abs(values[neighbor_index])
        if is_isolated and re.fullmatch(r"-?99+\.0", str(values[index])):
            return [values[index]] if counts[index] > 1 else []
    return []


def _find_discrete_codes(numbers: np.ndarray, scale_maxima: Sequence[int]) -> list[float]:
    """Returns the codes among integers that otherwise lie between 0 and one of `scale_maxima`."""
    values = np.unique(numbers[np.isfinite(numbers)])
    if len(values) > 14 or (values % 1).any():
        return []
    for scale_maximum in scale_maxima:
        is_regular = (values >= 0) & (values <= scale_maximum)
        codes = values[~is_regular]
        if (
            is_regular.sum() > 1
            and 0 < len(codes) <= 3
            and all(_MISSING_CODE.fullmatch(str(int(code))) for code in codes)
            and (scale_maximum == 1 or (np.abs(codes) > 3 * values[is_regular].max()).all())
        ):
            return codes.tolist()
    return []


def check_missing_codes(columns: Sequence[Column], target_format: TargetFormat) -> None:
    """Raises an ambiguity error if a number in the target columns may encode a missing value."""
    values = stack_numbers(columns)
    totals = np.nansum(values, axis=1)
    if target_format == "votes" and len(set(totals[totals != 0])) == 1:
        return
    codes = set(_find_discrete_codes(values, scale_maxima=(1,)))
    for numbers in values.T if target_format != "votes" else ():
        codes.update(_find_discrete_codes(numbers, scale_maxima=(1, 2, 10)))
        codes.update(_find_extreme_codes(numbers))
        if target_format == "choices" and set(numbers[numbers < 0]) == {-1}:
            codes.add(-1)
    if codes:
        tokens = [*map(format_cell_number, sorted(codes))]
        is_code = np.isin(values, list(codes))
        names = [f"'{columns[index].name}'" for index in np.flatnonzero(is_code.any(0)).tolist()]
        raise make_ambiguity_error(
            f"{is_code.any(1).sum()} rows of {format_names(names, 3)} have {format_names(tokens)},"
            " which may encode a missing value.",
            [("a missing value", {"missing": tokens}), ("a valid value", {"missing": "none"})],
        )


def has_code_as_value(column: Column) -> bool:
    """Returns whether a positive code of `data.missing` is an ordinary value of `column`.

    That holds for identifiers, and for a one-digit code with larger and smaller values beside it.
    """
    codes = column.positive_codes and column.positive_codes.intersection(column.cells)
    if not codes:
        return False
    return column_inference.is_identifier_name(column.name) or all(
        len(code) == 1 and (column.numbers < int(code)).any() and (column.numbers > int(code)).any()
        for code in codes
    )

"""Predicates that infer a column's role from its name and its values."""

import collections
import re
from collections.abc import Sequence

import numpy as np

from rankmatch_jax.data.tables.table import Column, normalize_name, tokenize_name

REJECTED_STATUSES = ("rejected", "cancelled", "canceled")
FILE_WORDS = {"image", "img", "photo", "picture", "scan"}
FILE_WORDS |= {"file", "filename", "filepath", "path", "url"}
ID_WORDS = {"id", "index", "idx", "unnamed", "uid", "uuid"}
_RATER_WORDS = {"rater", "annotator", "worker", "user", "labeler", "labeller", "reader", "judge"}
_RATER_WORDS |= {"observer", "expert", "coder", "reviewer", "voter"}
_SUBJECT_WORDS = {"patient", "subject", "participant", "person", "individual", "identity"}
_WEIGHT_WORDS = {"score", "rating", "value", "weight", "count", "votes", "confidence"}
_STATUSES = {*REJECTED_STATUSES, "approved", "accepted", "submitted", "pending"}
_BOOLEANS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_SPLIT_BY_SPELLING = {
    **dict.fromkeys(("train", "training", "trn", "tr", "trainval", "labeled", "labelled"), "train"),
    **dict.fromkeys(("validation", "validate", "valid", "val", "dev", "publictest"), "validation"),
    **dict.fromkeys(("test", "testing", "tst", "te", "privatetest", "holdout", "heldout"), "test"),
    **dict.fromkeys(("eval", "evaluation"), "test"),
    **dict.fromkeys(("unlabeled", "unlabelled", "pool"), ""),
}
_DATE_OR_PRICE = re.compile(r"\d{4}-\d\d-\d\d|\d\d?[./]\d\d?[./]\d{4}|[$€£]")


def _strip_id_suffix(name: str) -> str:
    """Returns the words of `name` without a trailing `id` or `name`."""
    words = tokenize_name(name)
    return " ".join(words[:-1] if words[1:] and words[-1] in ("id", "name") else words)


def contains_word(name: str, words: set[str]) -> bool:
    """Returns whether one of the words of `name` is in `words`."""
    return not words.isdisjoint(tokenize_name(name))


def is_rater_name(name: str) -> bool:
    """Returns whether a column name, such as `WorkerId`, denotes a rater."""
    return _strip_id_suffix(name) in _RATER_WORDS


def is_rater_answer_name(name: str) -> bool:
    """Returns whether a column name, such as `rater_2`, denotes the answers of one rater."""
    return contains_word(name, _RATER_WORDS | {"r"})


def is_answer_name(name: str) -> bool:
    """Returns whether a column name, such as `label` or `Answer.mood`, denotes a rater's answer."""
    name = normalize_name(name)
    return name in ("label", "choice", "answer") or name.startswith("answer.")


def is_note_name(name: str) -> bool:
    """Returns whether a column name denotes free-text comments."""
    return normalize_name(name).removesuffix("s") in ("note", "comment", "remark")


def is_weight_name(name: str) -> bool:
    """Returns whether a column name may denote the weight of a vote."""
    return normalize_name(name) in _WEIGHT_WORDS


def is_id_name(name: str) -> bool:
    """Returns whether a column name denotes an identifier or a row index."""
    words = tokenize_name(name)
    return name in ("", "#") or not ID_WORDS.isdisjoint(words[:1] + words[-1:])


def is_subject_name(name: str) -> bool:
    """Returns whether a column name, such as `patient_id`, denotes a group of samples."""
    return _strip_id_suffix(name) in _SUBJECT_WORDS | {"group", "subj"}


def is_identifier_name(name: str) -> bool:
    """Returns whether a column name denotes the id of a row, a subject, a rater or a file."""
    return is_id_name(name) or _strip_id_suffix(name) in _SUBJECT_WORDS | _RATER_WORDS | FILE_WORDS


def _parse_split_name(cell: str) -> str | None:
    words = [word for word in tokenize_name(cell) if word not in ("set", "data", "split")]
    return _SPLIT_BY_SPELLING.get("".join(words))


def parse_split_names(column: Column) -> dict[str, str | None]:
    """Maps each distinct cell to its split, or to None. Reads booleans under a name: `is_test`."""
    cells = column.unique_values
    true_split = next(filter(None, map(_SPLIT_BY_SPELLING.get, tokenize_name(column.name))), None)
    if true_split and all(normalize_name(cell) in _BOOLEANS for cell in cells):
        false_split = "test" if true_split == "train" else "train"
        return {c: true_split if _BOOLEANS[normalize_name(c)] else false_split for c in cells}
    return {cell: _parse_split_name(cell) for cell in cells}


def is_split_column(column: Column) -> bool:
    """Returns whether the column is named `split`, or most of its cells name a split."""
    if normalize_name(column.name) == "split":
        return True
    is_flag = " ".join(tokenize_name(column.name)[:2]) in ("is test", "is train", "is training")
    if not is_flag and (not column.parse_errors or len(column.unique_values) > 12):
        return False
    split_by_cell = parse_split_names(column)
    splits = [split_by_cell[cell] for cell in column.non_missing_cells if cell]
    return ("train" in splits or "test" in splits) and 2 * splits.count(None) < len(splits)


def is_status_column(column: Column) -> bool:
    """Returns whether the column holds an annotation tool's review status of each answer."""
    if not contains_word(column.name, {"status"}) or not column.unique_values:
        return False
    return _STATUSES.issuperset(map(normalize_name, column.unique_values))


def has_too_few_groups(column: Column, sample_keys: Sequence[object]) -> bool:
    """Returns whether the column has too few groups for a test set of about the intended size."""
    pairs = zip(column.non_missing_cells, sample_keys, strict=True)
    group_count = len({normalize_name(cell) or (key,) for cell, key in pairs})
    sample_count = len(set(sample_keys))
    if group_count < min(5, sample_count):
        return True
    return group_count < 8 and sample_count >= 10 * group_count


def count_values_per_sample(column: Column, sample_keys: Sequence[object]) -> list[int]:
    """Returns the number of distinct non-missing cells of each sample that has any."""
    pairs = set(zip(sample_keys, column.non_missing_cells, strict=True))
    return list(collections.Counter(key for key, cell in pairs if cell).values())


def varies_within_samples(column: Column, sample_keys: Sequence[object]) -> bool:
    """Returns whether at least a third of the samples have several values in `column`."""
    counts = count_values_per_sample(column, sample_keys)
    return 3 * sum(count > 1 for count in counts) >= max(len(counts), 1)


def _list_answers(column: Column) -> list[str]:
    return [normalize_name(answer) for answers in column.answers for answer in answers]


def is_categorical_column(column: Column) -> bool:
    """Returns whether the column's values recur, unlike names, dates and free text."""
    values = _list_answers(column)
    if not values or _DATE_OR_PRICE.match(values[0]):
        return False
    distinct_count = len(set(values))
    return distinct_count <= max(len(values) // 2, 10) and distinct_count < max(len(values), 4)


def is_class_index_column(column: Column) -> bool:
    """Returns whether it holds recurring integers that are small or named like `label`."""
    numbers = column.numbers[~np.isnan(column.numbers)]
    values = np.unique(numbers)
    if len(values) < 2 or (values % 1).any() or len(numbers) < 2 * len(values):
        return False
    is_small = abs(values[0]) <= 1 and values[-1] <= 10
    return is_small or contains_word(column.name, {"label", "class", "category"})


def are_rater_columns(columns: Sequence[Column]) -> bool:
    """Returns whether each of several columns appears to hold one rater's answers."""
    if len(columns) < 2:
        return False
    if any(column.is_numeric and not column.is_empty for column in columns):
        return all(is_rater_answer_name(column.name) for column in columns)
    answer_sets = [set(_list_answers(column)) for column in columns if not column.is_empty]
    counts = collections.Counter(answer for answers in answer_sets for answer in answers)
    return all(any(counts[answer] > 1 for answer in answers) for answers in answer_sets)

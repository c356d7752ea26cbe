"""Infers which columns are the targets, and their `TargetFormat`."""

from collections.abc import Sequence

import numpy as np

from rankmatch_jax.data.config import DataConfig
from rankmatch_jax.data.dataset import check_limits
from rankmatch_jax.data.tables import (
    column_inference,
    missing_codes,
    multilabel_cells,
    vote_detection,
)
from rankmatch_jax.data.tables.ambiguity import (
    MAX_INTERPRETATIONS,
    Interpretation,
    make_ambiguity_error,
)
from rankmatch_jax.data.tables.cell_parsing import NUMBER_LIKE
from rankmatch_jax.data.tables.table import Column, get_names, stack_numbers
from rankmatch_jax.data.tables.table_schema import TargetFormat
from rankmatch_jax.utils.errors import UserError, format_names


def _describe_targets(label: str, names: Sequence[str], task: str) -> Interpretation:
    return f"{label} {format_names(names, 4)}", {"targets": names, "task": task}


def _describe_votes(names: Sequence[str]) -> Interpretation:
    return _describe_targets("votes for", names, "distribution")


def _list_rater_interpretations(names: Sequence[str]) -> list[Interpretation]:
    return [
        ("each number is a vote for that class", {"raters": names, "task": "distribution"}),
        ("regression of the raters' mean", {"raters": names, "task": "regression"}),
    ]


def _list_regression_interpretations(names: Sequence[str]) -> list[Interpretation]:
    names = [name for name in names if not column_inference.is_id_name(name)]
    subsets = [[name] for name in names[::-1][:MAX_INTERPRETATIONS]]
    if 1 < len(names) <= MAX_INTERPRETATIONS:
        subsets.insert(0, names)
    return [_describe_targets("regression of", subset, "regression") for subset in subsets]


def _list_numeric_interpretations(columns: Sequence[Column]) -> list[Interpretation]:
    """Returns the interpretations of several numeric columns that include votes."""
    if blocks := list(vote_detection.find_vote_blocks(columns)):
        return [*map(_describe_votes, blocks)]
    reasons = vote_detection.find_non_vote_columns(stack_numbers(columns), get_names(columns))
    vote_columns = [column for column in columns if column.name not in reasons]
    if len(vote_columns) < 2:
        return []
    votes = _describe_votes(get_names(vote_columns))
    if vote_detection.find_non_vote_reason(vote_columns):
        return [*_list_regression_interpretations(get_names(columns)), votes]
    return [votes]


def _list_interpretations(columns: Sequence[Column], task: str | None) -> list[Interpretation]:
    """Returns the choices of targets that agree with `data.task`, the most likely first."""
    options = _list_tick_interpretations(columns, task)
    if task == "multilabel":
        return options
    if task != "classification":
        return options + _list_other_interpretations(columns, task)
    others = _list_other_interpretations(columns, "distribution")
    index_names = [c.name for c in columns if column_inference.is_class_index_column(c)]
    others += [_describe_targets("each row's class is in", [n], task) for n in index_names]
    return [(description, {**settings, "task": task}) for description, settings in others]


def _list_tick_interpretations(columns: Sequence[Column], task: str | None) -> list[Interpretation]:
    ticks = [c for c in columns if not c.is_empty and multilabel_cells.is_tick_column(c)]
    tags = [
        c for c in columns if task in (None, "multilabel") and multilabel_cells.may_hold_tags(c)
    ]
    if task == "multilabel":
        subsets = [ticks, *([c] for c in tags or columns if c not in ticks)]
    elif task is None and len(ticks) > 1 and _are_one_hot(ticks):
        names = get_names(ticks)
        return [
            _describe_targets("each row's class is one of", names, "classification"),
            _describe_targets("independent labels in", names, "multilabel"),
        ]
    elif task is None:
        subsets = [ticks * multilabel_cells.may_hold_ticks(ticks), *([c] for c in tags)]
    else:
        return []
    return [
        _describe_targets("independent labels in", get_names(s), "multilabel") for s in subsets if s
    ]


def _list_other_interpretations(
    columns: Sequence[Column], task: str | None
) -> list[Interpretation]:
    """Returns the choices of regression targets, of votes, and of a column of classes."""
    numeric_columns = [column for column in columns if column.is_numeric]
    names = get_names(numeric_columns)
    options = []
    if column_inference.are_rater_columns(columns):
        options = _list_rater_interpretations(names)
    elif len(names) > 1:
        options = _list_numeric_interpretations(numeric_columns)
    options = [option for option in options if task in (None, option[1]["task"])]
    if not options and task != "distribution":
        options = _list_regression_interpretations(names)
    elif not options and len(names) > 1:
        options = [_describe_votes(names)]
    return options + [
        (f"each row's class is in {c.name}", {"targets": [c.name]})
        for c in columns
        if task != "regression" and not c.is_numeric and column_inference.is_categorical_column(c)
    ]


def _find_ambiguity_reason(columns: Sequence[Column], task: str | None) -> str | None:
    """Returns why several columns may not all be targets, or None."""
    if task in ("multilabel", "classification") and all(
        map(multilabel_cells.is_tick_column, columns)
    ):
        return None
    if task == "multilabel":
        return "some hold other values than ticks"
    text_names = [column.name for column in columns if not column.is_numeric]
    if len(text_names) in (0, len(columns)) and column_inference.are_rater_columns(columns):
        return None if text_names else "each may hold one rater's answers"
    if text_names:
        return f"'{text_names[0]}' holds text"
    if task is None:
        return vote_detection.find_non_vote_reason(columns)
    reasons = vote_detection.find_non_vote_columns(stack_numbers(columns), get_names(columns))
    all_large = list(reasons.values()) == [vote_detection.NEVER_ZERO] * len(columns)
    expects_votes = task != "regression" and not all_large
    names = [name for name in reasons if expects_votes or column_inference.is_id_name(name)]
    return "; ".join(f"'{name}' {reasons[name]}" for name in names[:3]) or None


def select_target_columns(
    candidates: Sequence[Column], task: str | None, has_rater_column: bool
) -> list[Column]:
    """Selects the target columns if `data.targets` is not set.

    Args:
      candidates: The columns that have no other role.
      task: The value of `data.task`.
      has_rater_column: Whether another column identifies each row's rater.

    Returns:
      The target columns. Raises an ambiguity error if several selections are plausible.
    """
    columns = [column for column in candidates if not column.is_empty] or list(candidates)
    if not columns:
        raise UserError("The table has no target column: every column has another role.")
    answers = [column for column in columns if column_inference.is_answer_name(column.name)]
    if has_rater_column and len(answers) == 1:
        weights = [c for c in columns if c.is_numeric and column_inference.is_weight_name(c.name)]
        if weights:
            raise make_ambiguity_error(
                f"'{weights[0].name}' may be a vote weight, which needs one column per class.",
                _list_interpretations([*answers, *weights], task),
            )
        return answers
    if len(columns) > 1 and (reason := _find_ambiguity_reason(columns, task)):
        raise make_ambiguity_error(
            f"Cannot infer data.targets from {format_names(get_names(columns))}, which are not"
            f" votes: {reason}. data.targets can name any of them.",
            _list_interpretations(columns, task),
        )
    return columns


def _check_vote_columns(columns: Sequence[Column]) -> None:
    """Raises an ambiguity error unless the evidence is that the columns hold votes."""
    names, reason = get_names(columns), vote_detection.find_non_vote_reason(columns)
    options = []
    if column_inference.are_rater_columns(columns):
        options, reason = _list_rater_interpretations(names), reason or "each may be a rater"
    if reason:
        options.append(("votes, divided by each row's total", {"task": "distribution"}))
        options.append(("one regression target per column", {"task": "regression"}))
        raise make_ambiguity_error(
            f"Cannot infer data.task: {format_names(names)} are not votes: {reason}.", options
        )


def _infer_answer_format(
    columns: Sequence[Column], task: str | None, has_raters: bool
) -> TargetFormat:
    """Returns the format of columns in which each cell is an answer or a single target."""
    if task in ("distribution", "classification"):
        return "choices"
    answers = {a for c in columns if not c.is_numeric for row in c.answers for a in row}
    if task is None and not all(map(NUMBER_LIKE.fullmatch, answers)):
        if len(columns) == 1 and not column_inference.is_categorical_column(columns[0]):
            raise make_ambiguity_error(
                f"Cannot infer data.task: '{columns[0].name}' holds text such as"
                f" {format_names(columns[0].unique_values, 3)}, which is not a number and does not"
                " recur as classes do.",
                [("each value is a class", {"task": "classification"})],
            )
        return "choices"
    are_ratings = has_raters or len(columns) > 1 or bool(answers)
    if task is None and (are_ratings or column_inference.is_class_index_column(columns[0])):
        options: list[Interpretation] = [
            ("each number is a vote for that class", {"task": "distribution"}),
            ("regression of the number, or of the raters' mean", {"task": "regression"}),
        ]
        if not are_ratings:
            options[0] = ("each number is the row's class", {"task": "classification"})
        raise make_ambiguity_error(
            f"Cannot infer data.task: the numbers in {format_names(get_names(columns))} may be"
            " classes or regression targets.",
            options,
        )
    return "ratings" if are_ratings else "measurements"


def _infer_multilabel_format(columns: Sequence[Column], config: DataConfig) -> TargetFormat:
    """Returns "tags" for text, or for one column of label numbers, and otherwise "ticks"."""
    if config.raters:
        raise UserError(
            "data.raters is set with data.task=multilabel; expected one row for each rater, with"
            " data.rater_column."
        )
    if len(columns) == 1 and config.labels and config.labels != (columns[0].name,):
        return "tags"
    has_ticks = any(not c.is_empty and multilabel_cells.is_tick_column(c) for c in columns)
    is_numeric = len(columns) > 1 and all(column.is_numeric for column in columns)
    return "ticks" if has_ticks or is_numeric else "tags"


def _are_one_hot(columns: Sequence[Column]) -> bool:
    """Returns whether the columns hold ticks such as `x` or `true`, at most one in each row."""
    return np.nansum(multilabel_cells.read_ticks(columns), axis=1).max() == 1


def _check_multilabel_ambiguity(columns: Sequence[Column], labels: Sequence[str]) -> None:
    """Raises an ambiguity error if the columns may hold independent labels as well as votes."""
    options: list[Interpretation] = [("independent labels", {"task": "multilabel"})]
    names = get_names(columns)
    if multilabel_cells.may_hold_ticks(columns):
        if all(map(column_inference.is_rater_answer_name, names)):
            return
        if _are_one_hot(columns):
            options.append(("one class for each row", {"task": "classification"}))
        if all(column.is_numeric for column in columns):
            options.append(("votes, divided by each row's total", {"task": "distribution"}))
        else:
            options.append(("each column is one rater's vote", {"task": "distribution"}))
    elif len(columns) == 1 and multilabel_cells.may_hold_tags(columns[0]):
        if set(columns[0].unique_values) <= set(labels):
            return
        if any(len(answers) > 1 for answers in columns[0].answers):
            options.append(("each value is a vote", {"task": "distribution"}))
        else:
            options.append(("each whole cell is a class", {"task": "classification"}))
    else:
        return
    raise make_ambiguity_error(
        f"Cannot infer data.task: {format_names(names)} may hold independent labels or votes.",
        options,
    )


def infer_target_format(
    columns: Sequence[Column], config: DataConfig, has_rater_column: bool = False
) -> TargetFormat:
    """Infers what the target columns hold.

    Args:
      columns: The target columns.
      config: Supplies `task`, `raters`, `labels` and `missing`.
      has_rater_column: Whether another column identifies each row's rater.

    Returns:
      The format. Raises an ambiguity error if the task is unclear or a value may be a sentinel.
    """
    check_limits(0, len(columns))
    if config.task == "multilabel":
        return _infer_multilabel_format(columns, config)
    if config.task is None and not config.raters and not has_rater_column:
        _check_multilabel_ambiguity(columns, config.labels)
    all_numeric = all(column.is_numeric for column in columns)
    has_several_targets = len(columns) > 1 and not config.raters
    target_format: TargetFormat
    if has_several_targets and all_numeric and config.task is None:
        _check_vote_columns(columns)
        target_format = "votes"
    elif has_several_targets and config.task == "classification" and _are_one_hot(columns):
        target_format = "votes"
    elif has_several_targets and (all_numeric or not column_inference.are_rater_columns(columns)):
        # Text in these columns is reported later, as parse errors.
        target_format = "measurements" if config.task in (None, "regression") else "votes"
    else:
        task = config.task or ("distribution" if config.labels else None)
        target_format = _infer_answer_format(columns, task, has_rater_column or bool(config.raters))
    if not config.missing and not config.labels:
        missing_codes.check_missing_codes(columns, target_format)
    return target_format

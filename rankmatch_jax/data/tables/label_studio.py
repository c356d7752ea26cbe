"""Converts Label Studio's export of the tasks from `suggest` and `audit` to a table of labels.

Every task has a `TaskRecord` among its data, so an export in the JSON, JSON-MIN or CSV format
needs no settings. Other exports are read as ordinary tables.
"""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rankmatch_jax.data.config import DataConfig
from rankmatch_jax.data.tables.cell_parsing import parse_json_answers
from rankmatch_jax.data.tables.table import Column, Table
from rankmatch_jax.tasks import CLASSIFICATION, DISTRIBUTION, MULTILABEL
from rankmatch_jax.utils.errors import DataIssue, UserError, format_names

RECORD_KEY = "rankmatch"
CHOICES_CONTROL = "label"

Annotation = dict[str, list[Any]]  # The chosen classes or the entered number, by control name.


class TaskRecord(NamedTuple):
    """What a task stores as JSON under `RECORD_KEY`. The field names are the file format.

    Attributes:
      sample: A key of the sample, which is the same in every round.
      cells: The text of its row without the targets, by column name.
      settings: The `DataConfig` values that read such rows; `targets` is always set.
      number_controls: The name of each target's `Number` control, if there are any.
      unknown_targets: The multi-label targets that stay unknown unless they are chosen.
    """

    sample: str
    cells: dict[str, str]
    settings: dict[str, Any]
    number_controls: Sequence[str] = ()
    unknown_targets: Sequence[str] = ()


def _parse_annotations(cell: str) -> list[Annotation]:
    """Parses a task's `annotations` in the JSON format, without those that were skipped."""
    return [
        {
            region["from_name"]: region["value"].get("choices") or [region["value"].get("number")]
            for region in annotation["result"] or ()
            if region["type"] in ("choices", "number")
        }
        for annotation in json.loads(cell or "[]")
        if not annotation.get("was_cancelled")
    ]


def _get_cell(table: Table, name: str, index: int) -> str:
    column = table.find_column(name)
    return column.cells[index] if column else ""


def _parse_flat_annotations(table: Table, index: int, record: TaskRecord) -> list[Annotation]:
    """Parses a row in the JSON-MIN or CSV format, which holds one annotation or none."""
    annotation = {}
    for name in (CHOICES_CONTROL, *record.number_controls):
        if cell := _get_cell(table, name, index) or _get_cell(table, f"{name}.choices", index):
            is_class_name = cell in record.settings["targets"]
            annotation[name] = [cell] if is_class_name else parse_json_answers(cell)
    return [annotation] if annotation or _get_cell(table, "annotation_id", index) else []


class _AnnotatedTask(NamedTuple):
    row_index: int
    record: TaskRecord
    annotations: list[Annotation]


def _iterate_tasks(table: Table, record_column: Column) -> Iterator[_AnnotatedTask]:
    """Yields the tasks in the order of their ids, which is that of their import."""
    tasks: dict[float, _AnnotatedTask] = {}
    id_column = table.find_column("id")
    for index, cell in enumerate(record_column.cells):
        try:
            record = TaskRecord(**json.loads(cell))
            if record_column.name == RECORD_KEY:
                annotations = _parse_flat_annotations(table, index, record)
            else:
                annotations = _parse_annotations(_get_cell(table, "annotations", index))
            task_id = float(id_column.cells[index]) if id_column else index
        except (ValueError, TypeError, KeyError) as error:
            raise UserError(
                f"{table.format_location(index)} is not a Label Studio task from suggest or audit"
                f" ({error!r}). Expected a project with no other tasks."
            ) from error
        task = tasks.setdefault(task_id, _AnnotatedTask(index, record, []))
        task.annotations.extend(annotations)
    return (tasks[task_id] for task_id in sorted(tasks))


def _merge_annotations(task: _AnnotatedTask, target_names: Sequence[str]) -> np.ndarray:
    """Returns a sample's `[targets]`: the sum of votes, the majority's classes or the mean."""
    record, task_name = task.record, task.record.settings.get("task")
    index_by_name = {name: index for index, name in enumerate(target_names)}
    values = np.full((len(task.annotations), len(target_names)), np.nan)
    for row, annotation in zip(values, task.annotations, strict=True):
        for control, name in zip(record.number_controls, record.settings["targets"], strict=False):
            row[index_by_name[name]] = np.array(annotation.get(control) or [None], float)[0]
        for name in filter(None, annotation.get(CHOICES_CONTROL, ())):
            row[index_by_name[name]] = np.nan_to_num(row[index_by_name[name]]) + 1
    totals, counts = np.nansum(values, axis=0), np.sum(~np.isnan(values), axis=0)
    if task_name == MULTILABEL.name and task.annotations:
        is_known = np.isin(target_names, record.settings["targets"])
        is_known &= ~np.isin(target_names, record.unknown_targets)
        return np.where(is_known | (counts > 0), 2 * totals >= len(values), np.nan)
    if task_name == CLASSIFICATION.name and totals.any():
        is_majority = totals == totals.max()  # A tie leaves the sample unlabeled.
        return np.where(is_majority.sum() == 1, is_majority, np.nan)
    if task_name == DISTRIBUTION.name:
        return totals if totals.any() else np.full(len(totals), np.nan)
    return totals / np.where(counts > 0, counts, np.nan)


def _list_target_names(tasks: Sequence[_AnnotatedTask]) -> list[str]:
    """Returns the declared targets, then the classes that were added to the labeling config."""
    declared = (name for task in tasks for name in task.record.settings["targets"])
    annotations = (annotation for task in tasks for annotation in task.annotations)
    chosen = (name for annotation in annotations for name in annotation.get(CHOICES_CONTROL, ()))
    return [name for name in dict.fromkeys([*declared, *chosen]) if name]


def _check_tasks(table: Table, tasks: Sequence[_AnnotatedTask]) -> None:
    task_names = {task.record.settings.get("task") for task in tasks} - {None}
    if len(task_names) > 1:
        raise UserError(
            f"{table.name} has tasks for {format_names(sorted(map(str, task_names)))}; expected one"
            " value of data.task."
        )
    controls = {CHOICES_CONTROL}.union(*(task.record.number_controls for task in tasks))
    annotations = [annotation for task in tasks for annotation in task.annotations]
    if annotations and all(map(controls.isdisjoint, annotations)):
        raise UserError(
            f"No annotation in {table.name} has a result from {format_names(sorted(controls))}."
            " Expected the control names of the labeling config that suggest or audit wrote."
        )


def convert_export(table: Table) -> Table:
    """Converts an export to a table with one row per sample and one column per target.

    If a sample is in several tasks, the last one with an annotation counts. An audit therefore
    replaces the labels of earlier rounds in the same project.

    Args:
      table: Any table.

    Returns:
      The converted table with its `settings`, or `table` itself if it has no `TaskRecord`s.
    """
    record_column = table.find_column(f"data.{RECORD_KEY}") or table.find_column(RECORD_KEY)
    if record_column is None or not any(c.startswith('{"sample"') for c in record_column.cells):
        return table
    tasks = list(_iterate_tasks(table, record_column))
    _check_tasks(table, tasks)
    target_names = _list_target_names(tasks)
    settings = {key: value for task in tasks for key, value in task.record.settings.items()}
    samples: dict[str, tuple[_AnnotatedTask, np.ndarray]] = {}
    skipped = list(table.skipped)
    for task in tasks:
        targets = _merge_annotations(task, target_names)
        if task.annotations and np.isnan(targets).all():
            message = "a task's annotations are empty or tied, and give no label"
            skipped.append(DataIssue(message, table.format_location(task.row_index)))
        if task.record.sample not in samples or not np.isnan(targets).all():
            samples[task.record.sample] = task, targets
    tasks, rows = [task for task, _ in samples.values()], [row for _, row in samples.values()]
    columns = [
        Column(name, [task.record.cells.get(name, "") for task in tasks])
        for name in dict.fromkeys(name for task in tasks for name in task.record.cells)
    ]
    columns += map(Column, target_names, np.array(rows).T)
    return dataclasses.replace(
        table,
        columns=columns,
        line_numbers=[table.line_numbers[task.row_index] for task in tasks],
        positions=range(len(tasks)),
        skipped=skipped,
        settings=settings | {"targets": target_names},
    )


def apply_settings(config: DataConfig, settings: Mapping[str, Any]) -> DataConfig:
    """Returns `config` with a table's `settings` in place of its unset values."""
    updates: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in settings.items()
        if not getattr(config, key, True)
    }
    return dataclasses.replace(config, **updates)

"""Writes Label Studio's tasks and labeling config. `data.tables.label_studio` reads the export.

The formats are those of https://labelstud.io/guide/tasks and https://labelstud.io/tags.
"""

import itertools
import json
import logging
import os
import re
import shlex
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from rankmatch_jax.data.dataset import Dataset
from rankmatch_jax.data.decoding.input_spec import ImageSpec
from rankmatch_jax.data.samples import Inputs, get_part_values
from rankmatch_jax.data.tables.label_studio import CHOICES_CONTROL, RECORD_KEY, TaskRecord
from rankmatch_jax.data.tables.table import format_cell_number
from rankmatch_jax.experiments import labeling
from rankmatch_jax.experiments.labeling import LabelingContext, TargetSchema
from rankmatch_jax.inference import output_files
from rankmatch_jax.reporting import previews, templates
from rankmatch_jax.utils import cache, files
from rankmatch_jax.utils.errors import UserError

PREVIEW_SIZE = 512
# The task's text, which every control is attached to if there is no image.
TEXT_OBJECT = "sample"
_BROWSER_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif")
# Our own keys, and the columns that Label Studio adds to a flat export.
_RESERVED_NAME = re.compile(
    rf"{TEXT_OBJECT}|{CHOICES_CONTROL}|{RECORD_KEY}|doubt|image(_\d+)?|target_\d+"
    r"|id|annotator|annotation_id|created_at|updated_at|lead_time|agreement|history",
    re.IGNORECASE,
)

LabelingTask = dict[str, Any]  # One task in Label Studio's import format.

log = logging.getLogger(__name__)


def check_target_schema(schema: TargetSchema) -> None:
    """Raises a `UserError` if the classes are unknown, since the labeling config lists them."""
    if not schema.names:
        raise UserError(
            "--format=label_studio needs the class names, and data.labels is not set. Expected"
            " --config.data.labels=NAME,NAME."
        )


def _list_number_controls(schema: TargetSchema) -> list[str]:
    """Returns a control name per target: its own if that is a free identifier, else an index."""
    if schema.task and schema.task.is_categorical:
        return []
    return [
        name
        if re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) and not _RESERVED_NAME.fullmatch(name)
        else f"target_{number}"
        for number, name in enumerate(schema.names, 1)
    ]


def _list_image_objects(image_count: int) -> list[str]:
    return ["image", *(f"image_{number + 1}" for number in range(1, image_count))][:image_count]


def _escape_variables(text: str) -> str:
    """Replaces `$`, with which an attribute refers to the task's data, by its full-width form."""
    return text.replace("$", "\N{FULLWIDTH DOLLAR SIGN}")


def format_labeling_config(schema: TargetSchema, image_titles: Sequence[str]) -> str:
    """Returns the XML of a project's labeling interface.

    Args:
      schema: Classes get a `Choices` control, and regression targets a `Number` each. A
        distribution gets both: the annotator's own vote, and the counts of other votes.
      image_titles: The name of each image input, if there are any.

    Returns:
      The labeling config.
    """
    view, image_objects = ElementTree.Element("View"), _list_image_objects(len(image_titles))
    object_name = next(iter(image_objects), TEXT_OBJECT)
    for name, title in zip(image_objects, image_titles, strict=True):
        if title:
            ElementTree.SubElement(view, "Header", value=_escape_variables(title))
        ElementTree.SubElement(view, "Image", name=name, value=f"${name}", zoomControl="true")
    ElementTree.SubElement(view, "Text", name=TEXT_OBJECT, value=f"${TEXT_OBJECT}")
    has_choices = schema.task is not None and not schema.task.is_regression
    if schema.task is not None and has_choices:
        mode = "single" if schema.task.is_distribution else "multiple"
        choices = ElementTree.SubElement(
            view, "Choices", name=CHOICES_CONTROL, toName=object_name, choice=mode
        )
        for name in schema.names:
            choice = ElementTree.SubElement(choices, "Choice", value=_escape_variables(name))
            if choice.get("value") != name:
                choice.set("alias", name)  # Results hold the alias in place of the value.
    for control, name in zip(_list_number_controls(schema), schema.names, strict=False):
        title = f"Further votes for {name}" if has_choices else name
        ElementTree.SubElement(view, "Header", value=_escape_variables(title), size="5")
        limits = {"min": "0"} if has_choices else {}
        ElementTree.SubElement(view, "Number", limits, name=control, toName=object_name)
    ElementTree.indent(view)
    return ElementTree.tostring(view, encoding="unicode") + "\n"


def _find_storage_directory(context: LabelingContext) -> Path | None:
    """Returns the innermost directory that holds all the data set's files, if it has any."""
    dataset = context.validated.dataset
    directories = {
        source.parent
        for name in dataset.input_spec.spatial_parts
        for source in get_part_values(dataset.inputs, dataset.input_spec, name)
        if isinstance(source, Path)
    }
    return Path(os.path.commonpath([*map(os.path.abspath, directories)])) if directories else None


def _make_image_urls(inputs: Inputs, storage_directory: Path | None) -> list[str]:
    """Links the files that a browser shows as training reads them, and embeds the other inputs."""
    spec, urls = inputs.input_spec, {}
    if isinstance(spec, ImageSpec) and not (spec.integer_window or spec.float_window):
        for index, source in enumerate(inputs.values):
            if isinstance(source, Path) and source.suffix.lower() in _BROWSER_SUFFIXES:
                assert storage_directory is not None
                path = os.fsencode(os.path.relpath(source, storage_directory.parent))
                urls[index] = f"/data/local-files/?d={urllib.parse.quote(path)}"
    indices = np.setdiff1d(np.arange(len(inputs)), list(urls)).astype(int)
    placeholder = templates.encode_image(np.full((8, 64), 255, np.uint8))
    for index, url in zip(
        indices, previews.encode_previews(inputs[indices], PREVIEW_SIZE), strict=True
    ):
        urls[index] = url or placeholder
    return [urls[index] for index in range(len(inputs))]


def _format_cell(value: Any) -> str:
    return format_cell_number(value) if isinstance(value, float) else value or ""


def _make_sample_keys(
    dataset: Dataset, indices: np.ndarray, inputs: Inputs, columns: labeling.SampleColumns
) -> list[str]:
    """Identifies samples in a way that depends on neither the round nor the output directory."""
    if not columns.images:
        return [(dataset.split_keys or dataset.ids)[index] for index in indices]
    fields: list[Sequence[Any]] = [*columns.features.values()]
    for part in map(inputs.get_part, inputs.input_spec.spatial_parts):
        fields += [
            part.digests,
            [isinstance(s, Path) and s.resolve().parts[-2:] for s in part.values],
        ]
    return [cache.hash_values(map(repr, row))[:16] for row in zip(*fields, strict=True)]


def _build_tasks(
    context: LabelingContext,
    indices: np.ndarray,
    columns: labeling.SampleColumns,
    names: Sequence[str],
) -> list[LabelingTask]:
    """Builds a task for each row at `indices`, from its cells in `columns` and its name."""
    dataset, schema = context.validated.dataset, context.target_schema
    cells = columns.images | columns.features | columns.groups
    if not dataset.split_keys:  # Otherwise an id column would change the split.
        cells = columns.ids | cells
    settings: dict[str, Any] = {"targets": schema.names}
    if schema.task:
        settings["task"] = schema.task.name
    if schema.is_ordered:
        settings["labels"] = schema.names
    if columns.images:
        settings["image_column"] = ",".join(columns.images)
    if columns.images and columns.features:
        settings["feature_columns"] = list(columns.features)
    if columns.groups:
        (settings["group_column"],) = columns.groups
    if dataset.splits and any(dataset.splits):
        settings["split_column"] = labeling.make_unique_name("split", [*cells, *schema.names])
        cells[settings["split_column"]] = [dataset.splits[index] for index in indices]
    inputs, storage_directory = context.get_inputs(indices), _find_storage_directory(context)
    part_names = context.input_spec.spatial_parts
    urls = {
        key: _make_image_urls(inputs.get_part(name), storage_directory)
        for key, name in zip(_list_image_objects(len(part_names)), part_names, strict=True)
    }
    keys = _make_sample_keys(dataset, indices, inputs, columns)
    number_controls, tasks = _list_number_controls(schema), []
    for row, (index, name) in enumerate(zip(indices, names, strict=True)):
        is_unknown = np.isnan(dataset.targets[index])
        record = TaskRecord(
            sample=keys[row],
            cells={key: _format_cell(column[row]) for key, column in cells.items()},
            settings=settings,
            number_controls=number_controls,
            unknown_targets=[*itertools.compress(schema.names, is_unknown & ~is_unknown.all())],
        )
        terms = [name, *(f"{key}: {record.cells[key]}" for key in columns.features)]
        data = {key: column[row] for key, column in urls.items()}
        data |= {TEXT_OBJECT: "; ".join(terms), RECORD_KEY: json.dumps(record._asdict())}
        tasks.append({"data": data})
    return tasks


def build_suggestion_tasks(
    context: LabelingContext, indices: np.ndarray, table_directory: Path
) -> list[LabelingTask]:
    """Builds a task for each row at `indices`, named by its path from `table_directory`.

    Args:
      context: The dataset and its target schema.
      indices: The dataset rows, `[rows]`.
      table_directory: The directory that paths are relative to.
    """
    columns = labeling.build_sample_columns(context, indices, table_directory)
    names = labeling.get_row_names(context.validated.dataset.select_rows(indices), table_directory)
    return _build_tasks(context, indices, columns, names)


def _make_region(task: LabelingTask, control: str, kind: str, value: Any) -> dict[str, Any]:
    object_name = "image" if "image" in task["data"] else TEXT_OBJECT
    return {"from_name": control, "to_name": object_name, "type": kind, "value": {kind: value}}


def _make_number_regions(
    task: LabelingTask, controls: Sequence[str], values: np.ndarray
) -> list[dict[str, Any]]:
    pairs = zip(controls, values.tolist(), strict=True)
    return [_make_region(task, name, "number", x) for name, x in pairs if not np.isnan(x)]


def _make_choice_regions(
    task: LabelingTask, names: Sequence[str], is_chosen: np.ndarray
) -> list[dict[str, Any]]:
    chosen = list(itertools.compress(names, is_chosen))
    return [_make_region(task, CHOICES_CONTROL, "choices", chosen)] if chosen else []


def build_audit_tasks(
    context: LabelingContext, result: labeling.AuditResult, table_directory: Path
) -> list[LabelingTask]:
    """Builds a task for each audited row, with its score as `doubt` and its label as an annotation.

    Args:
      context: The data.
      result: The audit.
      table_directory: The directory that the paths of further images are relative to.

    Returns:
      The tasks. Their rows keep their ids, and so their splits.
    """
    dataset, schema = context.validated.dataset.select_rows(result.indices), context.target_schema
    columns = labeling.build_sample_columns(context, result.indices, table_directory)
    for row, sample_id in enumerate(dataset.ids if columns.images else ()):
        cells = next(cells for cells in columns.images.values() if cells[row])
        # Samples that share their first file have ids such as `a.png+b.png` and `a.png#2`.
        is_path = len(dataset.input_spec.parts) == 1 or all(
            sample_id.count(mark) <= cells[row].count(mark) for mark in "+#"
        )
        cells[row] = sample_id if is_path else cells[row]
    tasks = _build_tasks(context, result.indices, columns, dataset.ids)
    values, controls = dataset.targets, _list_number_controls(schema)
    if dataset.task.is_distribution and dataset.vote_counts is not None:
        counts = dataset.vote_counts[:, None]
        values = np.where(counts > 0, (values * counts).round(), values)
    for task, score, targets, numbers in zip(
        tasks, result.scores.tolist(), dataset.targets, values, strict=True
    ):
        task["data"]["doubt"] = round(score, 3)
        regions = (
            _make_number_regions(task, controls, numbers)
            if controls
            else _make_choice_regions(task, schema.names, targets == 1)
        )
        task["annotations"] = [{"result": regions}]
    return tasks


def add_predictions(
    tasks: Sequence[LabelingTask], schema: TargetSchema, predictions: np.ndarray
) -> None:
    """Adds `[tasks, targets]` predictions as pre-annotations; of a distribution, its mode.

    Args:
      tasks: The Label Studio tasks, which are modified in place.
      schema: The task and the names of the targets.
      predictions: `[tasks, targets]`.
    """
    assert schema.task is not None
    controls = _list_number_controls(schema)
    for task, values in zip(tasks, predictions.astype(float), strict=True):
        prediction: dict[str, Any] = {"model_version": "rankmatch"}
        if schema.task.is_regression:
            rounded = np.array([float(f"{value:.6g}") for value in values])
            prediction["result"] = _make_number_regions(task, controls, rounded)
        elif schema.task.is_distribution:
            is_mode = np.arange(len(values)) == values.argmax()
            prediction["result"] = _make_choice_regions(task, schema.names, is_mode)
            prediction["score"] = min(values.max(), 1.0)
        else:
            (is_chosen,) = schema.task.compute_decisions(values[None])
            prediction["result"] = _make_choice_regions(task, schema.names, is_chosen)
            prediction["score"] = np.maximum(values, 1 - values).min()
        task["predictions"] = [prediction]


def write_project(
    context: LabelingContext, tasks: Sequence[LabelingTask], tasks_path: Path, config_path: Path
) -> None:
    """Writes the tasks and the labeling config, and logs how Label Studio finds the images.

    Args:
      context: The dataset and its target schema.
      tasks: The Label Studio tasks.
      tasks_path: The JSON file to write.
      config_path: The XML file to write.
    """
    config = format_labeling_config(context.target_schema, list(context.input_spec.spatial_parts))
    files.write_json(tasks_path, tasks)
    files.write_text(config_path, config)
    for path in (tasks_path, config_path):
        output_files.record_output(path)
    log.info(
        "Wrote %d tasks to %s, and their labeling config to %s", len(tasks), tasks_path, config_path
    )
    if directory := _find_storage_directory(context):
        log.info(
            "Start Label Studio with LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED=true"
            " LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT=%s, and add %s to the project as a local"
            " source storage, without syncing it.",
            shlex.quote(str(directory.parent)),
            directory,
        )

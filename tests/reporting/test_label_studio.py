import csv
import json
import urllib.parse
from xml.etree import ElementTree

import numpy as np
import pytest

from rankmatch_jax import UserError, suggest
from rankmatch_jax.data.config import DataConfig
from rankmatch_jax.data.readers.custom import read_custom
from rankmatch_jax.experiments import labeling
from rankmatch_jax.reporting import label_studio
from rankmatch_jax.utils.files import write_csv, write_json
from tests.helpers import save_image, unpack_tiny_model

ROW_COUNT = 12
NAMES = ("$image", "<b>a|b</b>", "id")
TASK_NAMES = ("regression", "distribution", "classification", "multilabel")


def make_targets(task_name):
    rng = np.random.default_rng(0)
    ticks = rng.integers(0, 2, (ROW_COUNT, 3)).astype(float)
    ticks[0], ticks[1] = 0, (1, np.nan, 0)
    return {
        "regression": np.where(np.isnan(ticks), np.nan, rng.normal(size=ticks.shape)),
        "distribution": rng.multinomial(10, [0.3, 0.3, 0.4], ROW_COUNT),
        "classification": np.eye(3)[np.arange(ROW_COUNT) % 3],
        "multilabel": ticks,
    }[task_name]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("label_studio")
    for row in range(ROW_COUNT):
        save_image(directory / f"photos/{row} #&é.png", row)
        save_image(directory / f"photos/side/{row}.tif", 100 + row)
    return directory


def create_context(directory, task_name, has_named_inputs=False):
    settings = {"data.task": task_name, "data.targets": NAMES, "data.image_column": "front"}
    if has_named_inputs:
        settings |= {"data.image_column": "front,side", "data.feature_columns": "sex,weight"}
    rows = [
        [f"photos/{row} #&é.png", f"photos/side/{row}.tif" if row % 4 else "", "fm "[row % 3]]
        + [row / 7 if row else "", *np.where(np.isnan(targets), None, targets)]
        for row, targets in enumerate(make_targets(task_name))
    ]
    write_csv(directory / "labels.csv", [["front", "side", "sex", "weight", *NAMES], *rows])
    settings |= {"model.teacher": unpack_tiny_model(directory), "data.group_column": "none"}
    return labeling.create_context_from_inputs(directory / "labels.csv", settings)


def build_audit_tasks(context, directory):
    targets = context.validated.dataset.targets
    result = labeling.AuditResult(np.arange(ROW_COUNT), np.ones(ROW_COUNT), targets)
    return label_studio.build_audit_tasks(context, result, directory)


def flatten_annotation(annotation):
    """Returns the fields of an annotation as Label Studio's JSON-MIN and CSV formats have them."""
    fields = {"annotator": 1, "annotation_id": 1}
    for region in annotation["result"]:
        choices = region["value"].get("choices")
        value = [region["value"]] if not choices else region["value"] if choices[1:] else choices[0]
        fields[region["from_name"]] = value
    return fields


def read_export(directory, tasks, export_format="json"):
    """Exports tasks as Label Studio does, the last one first, and reads them with no settings."""
    tasks = [task | {"id": number} for number, task in enumerate(tasks, 1)][::-1]
    records = [
        task["data"] | {"id": task["id"]} | flatten_annotation(annotation)
        for task in tasks
        for annotation in task.get("annotations", ())
    ]
    path = directory / f"export.{export_format.removesuffix('_min')}"
    if export_format == "csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, sorted({key for record in records for key in record}))
            writer.writeheader()
            writer.writerows(
                {k: v if isinstance(v, str) else json.dumps(v) for k, v in record.items()}
                for record in records
            )
    else:
        write_json(path, tasks if export_format == "json" else records)
    dataset = read_custom(DataConfig(file=str(path)))
    assert not dataset.issues
    return dataset


def make_annotation(choices=(), **numbers):
    values = [("label", "choices", list(choices))] if choices else []
    values += [(name, "number", number) for name, number in numbers.items()]
    return {"result": [{"from_name": n, "type": t, "value": {t: v}} for n, t, v in values]}


@pytest.mark.parametrize("has_named_inputs", [False, True])
@pytest.mark.parametrize("task_name", TASK_NAMES)
def test_audit_tasks_exported_in_any_format_read_as_the_same_data(
    directory, task_name, has_named_inputs
):
    context = create_context(directory, task_name, has_named_inputs)
    expected, tasks = context.validated.dataset, build_audit_tasks(context, directory)
    for export_format in ("json", "json_min", "csv"):
        dataset = read_export(directory, tasks, export_format)
        assert dataset.task is expected.task and tuple(dataset.target_names) == NAMES
        assert dataset.ids == expected.ids and dataset.features == expected.features
        assert repr(dataset.inputs) == repr(expected.inputs)
        np.testing.assert_array_equal(dataset.targets, expected.targets)
        np.testing.assert_array_equal(dataset.vote_counts, expected.vote_counts)


@pytest.mark.parametrize("task_name", TASK_NAMES)
def test_labeling_config_declares_all_that_tasks_use(directory, task_name):
    context = create_context(directory, task_name, has_named_inputs=True)
    tasks, schema = build_audit_tasks(context, directory), context.target_schema
    label_studio.add_predictions(tasks, schema, np.tile([0.7, 0.2, 0.1], (ROW_COUNT, 1)))
    label_studio.write_project(context, tasks, directory / "tasks.json", directory / "tasks.xml")
    elements = list(ElementTree.parse(directory / "tasks.xml").iter())
    element_by_name = {e.get("name"): e for e in elements if e.get("name")}
    variables = {e.get("value") for e in elements if "$" in e.get("value", "")}
    assert variables == {"$image", "$image_2", "$sample"}
    choices = [e.get("alias", e.get("value")) for e in elements if e.tag == "Choice"]
    assert choices == ([] if task_name == "regression" else list(NAMES))
    tasks = json.loads((directory / "tasks.json").read_text())
    for row, task in enumerate(tasks):
        (path,) = urllib.parse.parse_qs(urllib.parse.urlsplit(task["data"]["image"]).query)["d"]
        assert path == f"photos/{row} #&é.png"
        assert task["data"]["image_2"].startswith("data:image/jpeg")  # Browsers show no TIFF.
        for region in task["annotations"][0]["result"] + task["predictions"][0]["result"]:
            control = element_by_name[region["from_name"]]
            assert (control.tag.lower(), control.get("toName")) == (region["type"], "image")
    predicted = [region["value"] for region in tasks[0]["predictions"][0]["result"]]
    numbers = [{"number": value} for value in (0.7, 0.2, 0.1)]
    assert predicted == (numbers if task_name == "regression" else [{"choices": [NAMES[0]]}])


@pytest.mark.parametrize(
    ("task_name", "answers", "expected"),
    [
        ("classification", [[0], [2], [2]], [0, 0, 1]),
        ("classification", [[0], [2]], [np.nan] * 3),
        ("distribution", [[0], [2], [2], [2]], [0.25, 0, 0.75]),
        ("multilabel", [[0, 1], [1], []], [0, 1, 0]),
        ("multilabel", [[]], [0, 0, 0]),
        ("multilabel", [], [np.nan] * 3),
    ],
)
def test_export_several_annotators_are_merged_and_skips_ignored(
    directory, task_name, answers, expected
):
    tasks = build_audit_tasks(create_context(directory, task_name), directory)
    tasks[5]["annotations"] = [make_annotation([NAMES[i] for i in row]) for row in answers]
    tasks[5]["annotations"].append(make_annotation(NAMES[:1]) | {"was_cancelled": True})
    np.testing.assert_array_equal(read_export(directory, tasks).targets[5], expected)


def test_export_sample_in_two_tasks_takes_the_later_label(directory):
    context = create_context(directory, "regression")
    first, second = (
        label_studio.build_suggestion_tasks(context, np.array([3]), directory)[0] for _ in range(2)
    )
    first["annotations"] = [make_annotation(target_1=100)]
    tasks = [first, *build_audit_tasks(context, directory), second]
    expected = context.validated.dataset.targets
    np.testing.assert_array_equal(
        np.sort(read_export(directory, tasks).targets, 0), np.sort(expected, 0)
    )
    second["annotations"] = [make_annotation(target_1=1), make_annotation(target_1=2, target_2=5)]
    np.testing.assert_array_equal(read_export(directory, tasks).targets[0], [1.5, 5, np.nan])


@pytest.mark.parametrize("id_column", ["id", "kind"])
def test_audit_tasks_of_feature_vectors_keep_features_and_split_keys(tmp_path, id_column):
    rows = [
        [f"r{row if id_column == 'id' else row % 2}", row / 3 if row else "", row**0.5]
        for row in range(ROW_COUNT)
    ]
    write_csv(tmp_path / "table.csv", [[id_column, "sample", "label"], *rows])
    settings = {"data.targets": "label", "data.group_column": "none"}
    context = labeling.create_context_from_inputs(tmp_path / "table.csv", settings)
    expected = context.validated.dataset
    dataset = read_export(tmp_path, build_audit_tasks(context, tmp_path), "csv")
    assert (dataset.split_keys or dataset.ids) == (expected.split_keys or expected.ids)
    np.testing.assert_array_equal(dataset.inputs, expected.inputs)
    np.testing.assert_array_equal(dataset.targets, expected.targets)


def test_export_foreign_task_or_renamed_controls_raises(directory):
    tasks = build_audit_tasks(create_context(directory, "multilabel"), directory)
    with pytest.raises(UserError, match="row 1 is not a Label Studio task from suggest or audit"):
        read_export(directory, [*tasks, {"data": {"image": "other.png"}}])
    for task in tasks:
        task["annotations"] = [make_annotation(renamed=1)]
    with pytest.raises(UserError, match="No annotation in export.json has a result from label"):
        read_export(directory, tasks)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--output=a.csv", "--format=label_studio"], "expects a .json file"),
        (["--output=a.csv", "--pre_annotate"], "expects --format=label_studio"),
        (["--output=a.json", "--format=label_studio", "--pre_annotate"], "expects a trained run"),
        (["--output=a.json", "--format=label_studio", "--config.data.task=multilabel"], "labels="),
    ],
)
def test_suggest_inconsistent_flags_raise(directory, flags, message, monkeypatch):
    monkeypatch.chdir(directory)
    with pytest.raises(UserError, match=message):
        suggest.main(["--input=photos", *flags])

"""Ragged, long, JSON-valued and non-Unicode tables, path patterns, and missing-value codes."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest

from rankmatch_jax import UserError
from rankmatch_jax.data.config import DataConfig
from rankmatch_jax.data.dataset import FeatureColumn
from rankmatch_jax.data.readers import custom, raw_inputs
from rankmatch_jax.data.tables import layout
from rankmatch_jax.data.tables.table_schema import TableSchema
from rankmatch_jax.utils.errors import raise_issues
from rankmatch_jax.utils.files import write_csv
from tests.data.table_helpers import follow_hint, make_data_config

ROW_COUNT = 12
INDICES = range(ROW_COUNT)
VALUES = [20.5 + 3 * index for index in INDICES]


@pytest.fixture
def read_table(tmp_path):
    """Returns a reader. Reading does not decode images, so the files are empty."""
    for index in INDICES:
        create_file(tmp_path / f"img/p{index}.png")

    def read_table(rows, file_encoding="utf-8", schema=None, **settings):
        text = io.StringIO()
        csv.writer(text).writerows(rows or [])
        if rows is not None:
            (tmp_path / "t.csv").write_bytes(text.getvalue().encode(file_encoding))
        dataset = custom.read_custom(make_data_config(file=tmp_path / "t.csv", **settings), schema)
        raise_issues(dataset.issues)
        return dataset

    return read_table


def create_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()


def make_long_rows(name_column, value_column="value"):
    rows = [
        [f"p{index}_{name}", f"img/p{index}.png", index % 2, name, VALUES[index] * factor]
        for index in INDICES
        for name, factor in (("dead", 1), ("green", 2), ("total", 3))
    ]
    return [["id", "path", "plot", name_column, value_column], *rows]


@pytest.mark.parametrize("has_header", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_read_ragged_rows_in_any_order_keeps_every_row(read_table, tmp_path, seed, has_header):
    rng = np.random.default_rng(seed)
    rows = [
        [f"p{index}", VALUES[index], 1.5, *["item_7", "rice", 2.5] * int(item_count)]
        for index, item_count in enumerate(rng.integers(0, 6, ROW_COUNT))
    ]
    header = [["dish", "energy", "mass"]] * has_header
    targets = "energy" if has_header else "2"
    dataset = read_table([*header, *rows], dir=tmp_path / "img", targets=targets)
    assert dataset.targets[:, 0].tolist() == VALUES
    assert bool(dataset.excluded) == has_header


@pytest.mark.parametrize(
    "make_cells",
    [lambda i: [i, 5], lambda i: [1, 234, 500 + i], lambda i: ["cat", "dog", "bird", "fox"]],
    ids=["decimal comma", "thousands comma", "unquoted list"],
)
def test_read_unquoted_commas_in_every_row_raises(read_table, make_cells):
    rows = [["image", "y"], *([f"img/p{index}.png", *make_cells(index)] for index in INDICES)]
    with pytest.raises(UserError, match="not in quotes"):
        read_table(rows, targets="y")


def test_find_header_after_metadata_lines_uses_cell_types(read_table):
    rows = [["Study", "Faces"], ["Year", 2024], ["image", "age"]]
    rows += [[f"img/p{index}.png", VALUES[index]] for index in INDICES]
    assert read_table(rows).targets[:, 0].tolist() == VALUES


@pytest.mark.parametrize(
    ("leading_lines", "row_format"),
    [
        (["Study,Faces", "Year,2024", "x,y"], "{index},{index}.5"),
        (["Study,spring", "", "mood,y"], "{word},{word}"),
        (["400,401,402,y"], "{index},1.5,3,{word}"),
        (["x1,y"], "a{index},c{parity}"),
        (["x,z,y", "the length,the mass,the strength"], "{index},2,{index}.5"),
        (["x,z,y", "°C,1,m/s"], "{index},2,{index}.5"),
    ],
)
def test_find_header_without_file_column_keeps_every_row(leading_lines, row_format):
    lines = [row_format.format(index=i, word="ab"[i % 2], parity=i % 2) for i in INDICES]
    rows = [line.split(",") for line in [*leading_lines, *lines]]
    table = layout.build_table(Path("t.csv"), list(enumerate(rows, 1)), ",")
    assert (table.columns[-1].name, len(table)) == ("y", ROW_COUNT)


def test_find_header_with_typo_in_first_row_reports_that_row(read_table):
    rows = [["sex", "y"], ["m", "abc"], *(["mf"[index % 2], VALUES[index]] for index in INDICES)]
    with pytest.raises(UserError, match="row 2 has 'abc'"):
        read_table(rows, targets="y")


def test_read_long_table_gives_one_target_per_name(read_table):
    rows = make_long_rows("target_name", "target")
    del rows[-1]
    rows[4][3], rows[7][3] = "Dead.", "ｄｅａｄ"  # Spellings of one name.
    dataset = read_table(rows, targets="target")
    expected = np.outer(VALUES, [1, 2, 3])
    expected[-1, -1] = np.nan
    assert (dataset.task.name, dataset.target_names) == ("regression", ["dead", "green", "total"])
    np.testing.assert_array_equal(dataset.targets, expected)
    np.testing.assert_array_equal(read_table(None, schema=dataset.table_schema).targets, expected)


def test_read_long_table_with_cell_value_as_target_selects_it(read_table):
    dataset = read_table(make_long_rows("component"), targets="green")
    assert dataset.targets[:, 0].tolist() == [2 * value for value in VALUES]


def test_read_long_table_with_unclear_name_column_offers_both_interpretations(read_table):
    rows = make_long_rows("component")
    pivoted, averaged = (follow_hint(read_table, rows, i, targets="value") for i in range(2))
    assert pivoted.targets[0].tolist() == [20.5, 41, 61.5]
    assert averaged.targets[0].tolist() == [41]


def test_read_long_table_with_two_values_of_one_target_raises(read_table):
    rows = [*make_long_rows("variable"), ["extra", "img/p0.png", 0, "green", 7.5]]
    with pytest.raises(UserError, match="conflicts.*rater_column.*row 38 with t.csv row 2"):
        read_table(rows, targets="value")


def test_read_long_vote_counts_gives_one_class_per_name(read_table):
    rows = [[f"img/p{i}.png", *vote] for i in INDICES for vote in (("joy", 3), ("fear", 1))]
    dataset = read_table([["image", "mood", "count"], *rows], targets="count", task="distribution")
    assert (dataset.target_names, dataset.targets[0].tolist()) == (["joy", "fear"], [0.75, 0.25])


def test_read_trial_log_hint_averages_subjects(read_table):
    rows = [["rt", "stimulus", "response", "subject_id"]]
    for subject, offset in (("ab", -10), ("cd", 10)):
        for index in INDICES:
            rows.append(["null", "<p>+</p>", "null", subject])
            rows.append(
                [300 + index + offset, f"img/p{index}.png", VALUES[index] + offset, subject]
            )
    assert follow_hint(read_table, rows, targets="response").targets[:, 0].tolist() == VALUES


@pytest.mark.parametrize(
    ("make_object", "expected_names", "expected_first_row"),
    [
        (lambda i: {"quality": ["good", "poor"][i % 2]}, ["good", "poor"], [1, 0]),
        (lambda i: {"age": str(VALUES[i])}, ["fields.age"], [20.5]),
        (lambda i: {"a": i % 4, "b": 4 - i % 4}, ["fields.a", "fields.b"], [0, 1]),
    ],
)
def test_read_json_cells_gives_their_fields(
    read_table, make_object, expected_names, expected_first_row
):
    rows = [[f"img/p{i}.png", json.dumps(make_object(i) if i < 10 else {})] for i in INDICES]
    dataset = read_table([["filename", "fields"], *rows], targets="fields")
    assert (dataset.target_names, dataset.has_label.sum()) == (expected_names, 10)
    assert dataset.targets[0].tolist() == expected_first_row


@pytest.mark.parametrize(("hint_index", "expected_first_row"), [(0, [1, 1]), (1, [0.5, 0.5])])
def test_read_json_checkboxes_hint_selects_tags_or_votes(
    read_table, hint_index, expected_first_row
):
    rows = [[i, json.dumps({"tags": {"dark": True, "blur": i % 2 == 0}})] for i in INDICES]
    rows = [["filename", "fields"], *([f"img/p{i}.png", cell] for i, cell in rows)]
    dataset = follow_hint(read_table, rows, hint_index, targets="fields")
    assert dataset.target_names == ["blur", "dark"]
    assert dataset.targets[0].tolist() == expected_first_row


def test_read_json_cells_with_several_fields_hint_selects_one(read_table):
    rows = [[i, json.dumps({"mood": "ab"[i % 2], "site": "xyz"[i % 3]})] for i in INDICES]
    dataset = follow_hint(read_table, [["size", "fields"], *rows], 1, targets="fields")
    assert dataset.target_names == ["x", "y", "z"]
    assert [feature.name for feature in dataset.features] == ["size"]


@pytest.mark.parametrize("template", ["{0}/{1}.png", "{1}/{0}.png"])
def test_image_pattern_hint_selects_files_in_training_and_prediction(
    read_table, tmp_path, template
):
    directory = tmp_path / "dishes"
    for index in range(ROW_COUNT + 2):
        for view in ("depth", "rgb"):
            create_file(directory / template.format(f"d{index}", view))
    rows = [["dish", "energy"], *([f"d{index}", VALUES[index]] for index in INDICES)]
    dataset = follow_hint(read_table, rows, 1, dir=directory)
    expected = [directory / template.format(f"d{index}", "rgb") for index in range(ROW_COUNT + 2)]
    assert (list(dataset.inputs), dataset.has_label.sum()) == (expected, ROW_COUNT)
    from_table = raw_inputs.read_inputs(
        tmp_path / "t.csv", "image", (), dataset.table_schema, [tmp_path]
    )
    assert from_table.values == expected[:ROW_COUNT]
    inputs = raw_inputs.read_inputs(directory, "image", (), dataset.table_schema)
    assert list(inputs.values) == sorted(expected)


@pytest.mark.parametrize(
    ("pattern", "message"), [("a.png", "in braces"), ("{x}.png", "column 'x'")]
)
def test_image_pattern_invalid_raises(read_table, pattern, message):
    with pytest.raises(UserError, match=message):
        read_table([["name", "y"], ["p0", 1.5]], image_pattern=pattern)


@pytest.mark.parametrize("units", [["mm", "kg", "MPa"], ["[mm]", "(g)", "-"], ["", "", "furlong"]])
def test_read_units_row_is_skipped_and_named(read_table, units):
    rows = [["length", "mass", "y"], units, *([i, i % 5, VALUES[i]] for i in INDICES)]
    dataset = read_table(rows, targets="y")
    assert dataset.targets[:, 0].tolist() == VALUES
    assert [issue.location.split(" (")[0] for issue in dataset.excluded] == ["t.csv row 2"]


def test_read_with_layout_version_1_keeps_the_stored_rows(read_table, tmp_path):
    rows = [["length", "'-y"], ["mm", "-"], *([i, VALUES[i]] for i in INDICES)]
    read_table(rows, targets="-y")
    stored_schema = TableSchema(
        column_by_role={}, targets=("'-y",), features=(FeatureColumn(name="length"),)
    )
    dataset = custom.read_custom(DataConfig(file=str(tmp_path / "t.csv")), stored_schema)
    assert (dataset.target_names, len(dataset.ids)) == (["'-y"], ROW_COUNT + 1)


@pytest.mark.parametrize(
    ("encoding", "names"), [("cp1251", ["радость", "страх"]), ("cp1250", ["radość", "lęk"])]
)
def test_encoding_key_decodes_training_and_prediction_tables(read_table, tmp_path, encoding, names):
    rows = [names, *([index, VALUES[index]] for index in INDICES)]
    with pytest.raises(UserError, match="decoded as cp1252; data.encoding"):
        read_table(rows, encoding, targets=names[1])
    dataset = read_table(rows, encoding, targets=names[1], encoding=encoding)
    assert (dataset.features[0].name, dataset.target_names) == (names[0], names[1:])
    for file_encoding in (encoding, "utf-8"):
        (tmp_path / "new.csv").write_text(f"{names[0]}\n4\n", file_encoding)
        inputs = raw_inputs.read_inputs(
            tmp_path / "new.csv", "vector", dataset.features, dataset.table_schema
        )
        assert inputs.values.tolist() == [[4]]


def test_encoding_unset_is_named_in_summary_and_unknown_raises(read_table):
    rows = [["image", "возраст"], *([f"img/p{i}.png", VALUES[i]] for i in INDICES)]
    roles = read_table(rows, "cp1251").table_schema.group_columns_by_role()
    assert [names for role, names in roles.items() if "data.encoding" in role] == [["cp1252"]]
    with pytest.raises(UserError, match="data.encoding is 'cyrillic-ish'"):
        read_table(rows, "cp1251", encoding="cyrillic-ish")


def test_read_escaped_csv_restores_names_and_signed_ratings(read_table, tmp_path):
    labels, names = ["-2", "-1", "0", "+1", "+2"], ["-a.png", "=b.png", "@c.png", "'-d.png"]
    for name in names:
        create_file(tmp_path / name)
    write_csv(tmp_path / "t.csv", [["image", *labels], *([n, 0, 1, 2, 4, 0] for n in names)])
    for settings in ({}, {"targets": ",".join(labels)}):
        dataset = read_table(None, **settings)
        assert (dataset.ids, dataset.target_names) == (names, labels)
        assert dataset.ratings == [-2, -1, 0, 1, 2]


@pytest.mark.parametrize("task", ["regression", "distribution"])
@pytest.mark.parametrize("codes", [[-1], [9], [99], [-999], [-9, 99]])
def test_missing_codes_among_zero_and_one_hint_unlabels_rows(read_table, task, codes):
    labels = [*codes, *(index % 2 for index in range(ROW_COUNT - len(codes)))]
    rows = [["image", "sick"], *([f"img/p{i}.png", labels[i]] for i in INDICES)]
    dataset = follow_hint(read_table, rows, task=task)
    assert dataset.has_label.tolist() == [label in (0, 1) for label in labels]
    assert read_table(rows, task=task, missing="none").has_label.all()


def test_missing_code_in_one_hot_columns_hint_unlabels_row(read_table):
    rows = [[f"img/p{i}.png", *([9, 9] if i == 3 else [i % 2, 1 - i % 2])] for i in INDICES]
    dataset = follow_hint(read_table, [["image", "cat", "dog"], *rows], task="distribution")
    assert np.flatnonzero(~dataset.has_label).tolist() == [3]


def test_missing_code_check_accepts_counts_of_nine_raters(read_table):
    rows = [[f"img/p{i}.png", *[(9, 0), (1, 8), (0, 9)][i % 3]] for i in INDICES]
    assert read_table([["image", "cat", "dog"], *rows]).has_label.all()


def test_missing_code_leaves_identifiers_and_ordinary_values(read_table):
    rows = [[i, 11 - i, 9 if i == 0 else i % 2] for i in INDICES]
    dataset = follow_hint(read_table, [["id", "dose", "y"], *rows], targets="y", task="regression")
    assert (dataset.ids[9], dataset.inputs[2].tolist(), dataset.has_label.sum()) == ("9", [9], 11)

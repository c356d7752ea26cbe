"""Reading users' tables: the expected samples, or an ambiguity error whose flags give them."""

import json
import unicodedata

import numpy as np
import openpyxl
import pandas as pd
import pytest

from rankmatch_jax import UserError, from_arrays
from rankmatch_jax.data.config import DataConfig, SplitConfig
from rankmatch_jax.data.readers import custom
from rankmatch_jax.data.splits import assign_splits
from rankmatch_jax.data.summary import describe_dataset
from rankmatch_jax.data.validation import validate_dataset
from rankmatch_jax.utils.errors import raise_issues
from tests.data.table_helpers import follow_hint, make_data_config
from tests.helpers import save_image

CLEAN_CSV = "image,joy,fear\nimg/a.png,0.75,0.25\nimg/é b.png,0.5,0.5\nimg/c.png,,\n"
EXPECTED_TARGETS = [[0.75, 0.25], [0.5, 0.5], [np.nan, np.nan]]
CSV_VARIANTS = {
    "clean": CLEAN_CSV,
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "semicolons": CLEAN_CSV.replace(",", ";").replace("0.", "0,"),
    "windows": "\ufeff" + CLEAN_CSV.replace("\n", "\r\n").replace("/", "\\"),
    "title": "Votes, spring term\n\n" + CLEAN_CSV,
    "fenced": f"```csv\n{CLEAN_CSV}```\n",
    "empty rows": CLEAN_CSV.replace("\n", "\n,,\n\n"),
    "spaces": CLEAN_CSV.replace(",", " , "),
    "case": CLEAN_CSV.replace("image", "Image").replace("img/a.png", "IMG/A.PNG"),
    "decomposed": unicodedata.normalize("NFD", CLEAN_CSV),
    "percent signs": CLEAN_CSV.replace("0.75", "75%").replace("0.25", "25 %"),
    "percentages": CLEAN_CSV.replace("0.5", "50").replace("0.", ""),
    "counts": CLEAN_CSV.replace("0.75,0.25", "3,1").replace("0.5", "2"),
    "notes": CLEAN_CSV.replace("\n", ",Notes\n"),
    "repeated row": CLEAN_CSV + "img/a.png,0.75,0.25\n",
    "missing tokens": CLEAN_CSV.replace(",,", ",-,?"),
}
VOTES = np.random.default_rng(0).multinomial(9, [0.5, 0.3, 0.2], 12)
VOTES[:4, 0] += np.arange(4)


@pytest.fixture
def read_table(tmp_path):
    for seed, name in enumerate(["a", "é b", "c", *(f"{700 + n}" for n in range(12))]):
        save_image(tmp_path / f"img/{name}.png", seed)

    def read_table(text, name="t.csv", strict=True, **settings):
        if text is not None:
            (tmp_path / name).write_bytes(text.encode())
        dataset = custom.read_custom(make_data_config(file=tmp_path / name, **settings))
        if strict:
            raise_issues(dataset.issues)
        return dataset

    return read_table


def format_table(header, format_row):
    return "\n".join(
        [
            header,
            *(format_row(n, f"img/{700 + n}.png", ",".join(map(str, VOTES[n]))) for n in range(12)),
        ]
    )


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_read_csv_variants_gives_same_samples(read_table, variant):
    dataset = read_table(CSV_VARIANTS[variant])
    assert (dataset.task.name, dataset.target_names) == ("distribution", ["joy", "fear"])
    assert [file.name for file in dataset.inputs] == ["a.png", "é b.png", "c.png"]
    np.testing.assert_allclose(dataset.targets, EXPECTED_TARGETS)


def save_in_random_format(frame, directory, rng):
    """Saves `frame` in a random format and dialect, and returns the file name."""
    frame = frame.iloc[:, rng.permutation(frame.shape[1])].rename(
        columns=rng.choice([str, str.upper, str.title])
    )
    suffix = rng.choice(["csv", "csv", "csv", "xlsx", "parquet", "json", "jsonl"])
    index = rng.random() < 0.3
    has_title = rng.random() < 0.4
    path = directory / f"t.{suffix}"
    if suffix == "xlsx":
        frame.to_excel(path, index=index, startrow=2 * has_title, startcol=int(rng.integers(2)))
    elif suffix == "parquet":
        frame.to_parquet(path)
    elif suffix != "csv":
        frame.to_json(path, orient="records", lines=suffix == "jsonl")
    else:
        separator = rng.choice([",", ";", "\t", "|"])
        decimal = "," if separator == ";" else "."
        csv_options = {
            "na_rep": rng.choice(["", "NA", "n/a", "?"]),
            "quoting": int(rng.choice([0, 1, 2])),
        }
        lines = frame.to_csv(
            index=index, sep=separator, decimal=decimal, **csv_options
        ).splitlines()
        lines.insert(rng.integers(1, len(lines)), rng.choice(["", separator * frame.shape[1]]))
        lines[:0] = [
            rng.choice(["Study 4, café", "Exported: 2026-01-02", f"Sheet{separator * 2}"]),
            "",
        ][: has_title * rng.integers(1, 3)]
        path.write_bytes(
            rng.choice(["\n", "\r\n"])
            .join(lines)
            .encode(rng.choice(["utf-8", "utf-8-sig", "cp1252", "utf-16"]))
        )
    return path.name


@pytest.mark.parametrize("seed", range(120))
def test_read_random_file_format_gives_same_samples(read_table, tmp_path, seed):
    rng, files = np.random.default_rng(seed), [f"img/{700 + n}.png" for n in range(12)]
    sizes, class_names = (
        rng.uniform(1, 90, 12).round(2),
        rng.choice(["gaieté", "peur", "calme"], 12),
    )
    sizes[rng.integers(12)] = np.nan
    columns, settings = [
        ({"photo": files, **dict(zip(["gaieté", "peur", "calme"], VOTES.T, strict=True))}, {}),
        ({"file name": files, "größe": sizes, "part": ["train", "test"] * 6}, {}),
        (
            {
                "image": files * 2,
                "rater": ["ann"] * 12 + ["bo"] * 12,
                "label": [*class_names, *class_names[::-1]],
            },
            {},
        ),
        (
            {
                "x": rng.normal(size=12).round(4),
                "mood": class_names,
                "n": VOTES[:, 0],
                "größe": sizes,
            },
            {"targets": "größe"},
        ),
    ][seed % 4]
    frame = pd.DataFrame(columns)
    clean = read_table(frame.to_csv(index=False), "clean.csv", **settings)
    variant = read_table(None, save_in_random_format(frame, tmp_path, rng), **settings)

    def get_samples(dataset):
        features = [name.lower() for feature in dataset.features for name in feature.names]
        inputs = (
            dataset.inputs[:, np.argsort(features)] if features else [*map(str, dataset.inputs)]
        )
        return (
            dataset.task,
            inputs,
            dataset.targets[:, np.argsort([name.lower() for name in dataset.target_names])],
            dataset.splits,
        )

    np.testing.assert_equal(get_samples(variant), get_samples(clean))


@pytest.mark.parametrize(
    "name",
    [
        "{}",
        "{}.png",
        "0{}",
        "img/{}.PNG",
        "C:\\old\\{}.png",
        "https://example.org/x/{}.png?v=1",
        "/data/upload/3/0a1b2c3d-{}.png",
    ],
)
def test_file_resolver_with_path_variants_finds_files(read_table, tmp_path, name):
    dataset = read_table(
        format_table("n,Key,score", lambda n, *_: f"{n},{name.format(700 + n)},{n / 3}"),
        dir=tmp_path,
        targets="score",
    )
    assert [file.name for file in dataset.inputs[:12]] == [f"{700 + n}.png" for n in range(12)]
    assert (dataset.modality, len(dataset.ids), dataset.has_label.sum()) == ("image", 15, 12)


def test_file_resolver_with_ambiguous_or_sibling_name_raises(read_table, tmp_path):
    save_image(tmp_path / "more/a.png", 50)
    for name, message in (("a.png", "match several files"), ("more/c.png", "is missing")):
        with pytest.raises(UserError, match=message):
            read_table(f"image,age\n{name},3\n", dir=tmp_path)
    with pytest.raises(UserError, match="No column .* names files in"):
        read_table("a,y\n1.5,2\n2.5,3\n", dir=tmp_path, targets="y")


def test_read_space_separated_without_header_numbers_columns(read_table, tmp_path):
    assert read_table("img/a.png  1.5\nimg/c.png 2.5\n", "t.txt").targets.tolist() == [[1.5], [2.5]]
    dataset = follow_hint(
        read_table,
        "".join(
            f"{n + 1} {700 + n} {n % 4} {5 - n % 3} {3 - n % 4 + n % 3} {n * 7 % 60}\n"
            for n in range(12)
        ),
        dir=tmp_path / "img",
    )
    assert (dataset.target_names, dataset.ids[0]) == (["3", "4", "5"], "700")


def test_read_json_histogram_gives_vote_counts(read_table, tmp_path):
    records = [{"image_id": 700 + n, "label": [n % 3, 4, 5 - n % 3]} for n in range(12)]
    records[0]["label"] = [3, 3, 3]
    dataset = read_table(json.dumps(records), "t.json", dir=tmp_path / "img")
    np.testing.assert_allclose(dataset.targets[1], [1 / 9, 4 / 9, 4 / 9])
    assert (dataset.ratings, dataset.vote_counts[0]) == ([1, 2, 3], 9)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("year", lambda n: 2010 + n),
        ("Unnamed: 0", lambda n: n),
        ("x", lambda n: n + 1),
        ("fold", lambda n: n % 3),
        ("n", lambda n: VOTES[n].sum()),
        ("camera", lambda n: 7),
    ],
)
def test_select_targets_with_numeric_metadata_hint_excludes_it(read_table, name, value):
    dataset = follow_hint(
        read_table,
        format_table(
            f"image,joy,fear,calm,{name}", lambda n, file, votes: f"{file},{votes},{value(n)}"
        ),
    )
    np.testing.assert_allclose(dataset.targets, VOTES / VOTES.sum(1, keepdims=True))


def test_infer_target_format_when_ambiguous_hint_resolves_it(read_table):
    assert (
        follow_hint(
            read_table,
            format_table("image,h,w", lambda n, file, _: f"{file},{160 + n * n},{55 + n % 5}"),
        ).task.name
        == "regression"
    )
    scores = follow_hint(
        read_table,
        format_table("image,rater1,rater2", lambda n, file, _: f"{file},{1 + n % 5},{1 + n % 2}"),
    )
    assert scores.target_names == list("12345") and scores.targets[2].tolist() == [
        0.5,
        0,
        0.5,
        0,
        0,
    ]
    assert follow_hint(
        read_table, format_table("image,y", lambda n, file, _: f"{file},{n % 3}")
    ).target_names == list("012")


def test_missing_codes_in_targets_hint_unlabels_rows(read_table):
    classes = follow_hint(
        read_table,
        format_table("image,label", lambda n, file, _: f"{file},{n % 4 - 1}"),
        task="distribution",
    )
    assert (classes.target_names, classes.has_label.sum()) == (list("012"), 9)
    text = format_table("x,co", lambda n, *_: f"{n},{-200 if n < 2 else n / 7}")
    assert (
        follow_hint(read_table, text, targets="co").has_label.sum(),
        read_table(text, targets="co", missing="none").has_label.sum(),
    ) == (10, 12)


def test_read_one_row_per_rater_counts_votes(read_table):
    votes = [
        ("a", 1, "Joy"),
        ("a", 2, "joy"),
        ("a", 2, "joy"),
        ("a", 3, "fear"),
        ("c", 1, "fear"),
        ("c", 2, "NA"),
    ]
    dataset = read_table(
        "image,rater,label,time\n" + "".join(f"img/{i}.png,{r},{v},9\n" for i, r, v in votes)
    )
    assert (dataset.ids, dataset.target_names, dataset.vote_counts.tolist()) == (
        ["img/a.png", "img/c.png"],
        ["fear", "Joy"],
        [3, 1],
    )
    np.testing.assert_allclose(dataset.targets, [[1 / 3, 2 / 3], [1, 0]])


def test_read_numeric_answers_requires_task_and_sorts_by_value(read_table):
    text = "image,rater,label\nimg/a.png,x,10\nimg/a.png,y,2.0\nimg/a.png,z,2\n"
    assert follow_hint(read_table, text).target_names == ["2", "10"]
    assert read_table(text, task="regression").targets.tolist() == [[14 / 3]]
    assert read_table(text, labels="1,2,10").targets.tolist() == [[0, 2 / 3, 1 / 3]]


def test_read_annotation_tool_export_counts_accepted_answers(read_table):
    rows = [
        ("W1", "Approved", "calm"),
        ("W2", "Rejected", "dark"),
        ("W3", "Submitted", '"{""choices"": [""calm"", ""None""]}"'),
        ("W4", "Approved", "calm|None"),
    ]
    dataset = read_table(
        "HITId,WorkerId,AssignmentStatus,Input.url,Answer.mood\n"
        + "".join(f"H1,{w},{s},img/a.png,{a}\n" for w, s, a in rows)
    )
    assert dict(zip(dataset.target_names, dataset.targets[0], strict=True)) == {
        "calm": 0.6,
        "dark": 0,
        "None": 0.4,
    }
    rating_csv = (
        'image,annotator,stars\nimg/a.png,1,"[{""rating"": 2}]"\nimg/a.png,2,"[{""rating"": 5}]"\n'
    )
    assert read_table(rating_csv, task="regression").targets.tolist() == [[3.5]]
    assert read_table("image,ann,bo\nimg/a.png,calm,\nimg/c.png,dark,calm\n").targets.tolist() == [
        [1, 0],
        [0.5, 0.5],
    ]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("Usage", ("Training", "PrivateTest")),
        ("is_test", ("False", "True")),
        ("set", ("train", "test set")),
    ],
)
def test_split_column_with_any_name_is_inferred_from_values(read_table, name, values):
    assert (
        read_table(
            format_table(
                f"image,age,{name}", lambda n, file, _: f"{file},{n + 20.5},{values[n % 2]}"
            )
        ).splits
        == ["train", "test"] * 6
    )


def test_group_column_when_ambiguous_hint_resolves_it(read_table):
    patient_csv = format_table(
        "image,patient_id,age", lambda n, file, _: f"{file},{100 + n // 2},{30 + n // 2}"
    )
    assert follow_hint(read_table, patient_csv).groups[:3] == ["100", "100", "101"]
    cohort_csv = format_table(
        "image,age,group", lambda n, file, _: f"{file},{n + 20.5},{'ab'[n % 2]}"
    )
    assert not any(follow_hint(read_table, cohort_csv).groups) and all(
        read_table(cohort_csv, group_column="group").groups
    )
    assert follow_hint(
        read_table, format_table("image,solo,group,none", lambda n, file, votes: f"{file},{votes}")
    ).targets.shape == (12, 3)
    assert follow_hint(
        read_table,
        format_table("dose,group,y", lambda n, *_: f"{n},{n % 2},{n * 2.5}"),
        targets="y",
    ).inputs.shape == (12, 2)


def test_unlisted_files_are_appended_or_reported(read_table, tmp_path):
    (tmp_path / "img/again").symlink_to(".")
    (tmp_path / "img/up").symlink_to(tmp_path / "img")
    (tmp_path / "img/broken.png").write_text("text")
    (tmp_path / "img/clip.mov").touch()
    validated = validate_dataset(
        read_table(
            format_table("image,age", lambda n, file, _: f"{file},{n + 20.5}") + "\nimg/gone.png,",
            dir=tmp_path / "img",
        )
    )
    assert validated.dataset.ids[12:] == ["img/a.png", "img/c.png", "img/é b.png"]
    summary = "\n".join(
        describe_dataset(
            validated.dataset,
            assign_splits(validated.dataset, validated.duplicate_ids, SplitConfig(), 1),
        )
    )
    assert all(name in summary for name in ("img/broken.png", "img/clip.mov", "img/gone.png"))


@pytest.mark.parametrize("layout", ["sub-{0}/anat/sub-{0}_{1}.png", "case{0}/{1}.png"])
def test_unlisted_files_of_test_subjects_are_unused(read_table, tmp_path, layout):
    for n in range(24):
        save_image(tmp_path / "study" / layout.format(n // 2, "ab"[n % 2]), 100 + n)
    dataset = read_table(
        format_table("image,age", lambda n, *_: f"study/{layout.format(n, 'a')},{n + 20.5}"),
        dir=tmp_path / "study",
    )
    split_by_id = dict(
        zip(
            dataset.ids, assign_splits(dataset, np.arange(24), SplitConfig(), 1).splits, strict=True
        )
    )
    pairs = {
        tuple(split_by_id[f"study/{layout.format(n, scan)}"] for scan in "ab") for n in range(12)
    }
    assert pairs == {("labeled", "unlabeled"), ("test", "unused")}


def test_read_categorical_and_missing_features_encodes_them(read_table):
    text = format_table(
        "id;size;sex;user;name;Price",
        lambda n, *_: f"x{n};{'?' if n == 1 else f'{n},5'};{'MF'[n % 2]};{n};car {n};{n}0",
    )
    dataset = read_table(text, targets="PRICE")
    assert (dataset.modality, dataset.ids[1], [n for f in dataset.features for n in f.names]) == (
        "vector",
        "x1",
        ["size", "sex=f", "sex=m", "user"],
    )
    np.testing.assert_array_equal(dataset.inputs[:2], [[0.5, 0, 1, 0], [np.nan, 1, 0, 1]])
    assert read_table(text, targets="price", ignore="sex,user").inputs.shape == (12, 1)


def test_read_workbook_fills_merged_cells_and_reports_errors(read_table, tmp_path):
    book = openpyxl.Workbook()
    for row in [["column", "meaning"], ["image", "the photo"], ["age", "years"]]:
        book.active.append(row)
    sheet = book.create_sheet()
    for row in [
        ["Ages"],
        ["image", "age", "group"],
        *([f"img/{700 + n}.png", 20 + n, f"p{n}"] for n in range(12)),
    ]:
        sheet.append(row)
    sheet.merge_cells("A1:C1")
    sheet.merge_cells("C3:C4")
    book.save(tmp_path / "t.xlsx")
    assert read_table(None, "t.xlsx").groups[:3] == ["p0", "p0", "p2"]
    sheet["B5"], sheet["B6"] = "#DIV/0!", "=B4+1"
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(UserError, match=r"error \(2\): t.xlsx row 5 .*DIV.*row 6 .*formula"):
        read_table(None, "t.xlsx")
    with pytest.raises(UserError, match="not a readable Excel"):
        read_table("text", "t.xlsx")


def test_validate_with_several_issues_lists_each_once(read_table, tmp_path):
    (tmp_path / "img/bad.png").write_text("text")
    rows = [
        "a.png,1,2",
        "bad.png,-1,2",
        "c.png,0,0",
        "é b.png,x,1",
        "a.png,5,5",
        *(f"gone{n}.png,1,0" for n in range(5)),
    ]
    with pytest.raises(UserError) as error:
        validate_dataset(
            read_table(
                "image,joy,fear\n" + "".join(f"img/{row}\n" for row in rows),
                strict=False,
                task="distribution",
            )
        )
    lines = str(error.value).splitlines()
    expected_issues = [
        (3, "unreadable"),
        (3, "negative"),
        (4, "zero"),
        (5, "not a number"),
        (5, "only some"),
        (6, "conflicts"),
        (7, "missing (5)"),
    ]
    for row, message in expected_issues:
        assert sum(f"t.csv row {row}" in line and message in line for line in lines) == 1, message
    assert len(lines) == len(expected_issues) + 1 and "and 2 more" in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image;age\nimg/a.png;1.234\n", "ambiguous"),
        ("image,age\nimg/a.png,1,5\n", "decimal comma"),
        ("image,height,weight\nimg/a.png,1.8,75.5\n", "not votes"),
        ("image,a,b,total\nimg/a.png,1,2,3\n", "sum of the other columns"),
        ("image,price\nimg/a.png,$30\n", "not a number"),
        ("image,cover\nimg/a.png,45%\nimg/c.png,55\n", "percentages"),
        ("image,a,b,quality\nimg/a.png,1,2,blurred\n", "data.targets"),
        ("image,rater,label,score\nimg/a.png,x,joy,3\n", "vote weight"),
        ("image,a,A\nimg/a.png,1,2\n", "2 columns"),
        ("image,a,split\nimg/a.png,1,exam\n", "not train, validation or test"),
        ('image,a,notes\nimg/a.png,1,"blurry\nimg/c.png,2,ok\n', "row 2 has a quote"),
        ('image,a,notes\nimg/a.png,1,"\nimg/b.png,2,ok\nimg/c.png,2,"\n', "row 2 has a quote"),
        ("a,b\n1,2\n", "data.targets"),
        ("image,a\n", "no rows"),
        ("", "empty"),
    ],
)
def test_read_invalid_table_raises_with_cause(read_table, text, message):
    with pytest.raises(UserError, match=message):
        read_table(text)


@pytest.mark.parametrize("limit", ["MAX_ROWS", "MAX_TARGETS"])
def test_read_beyond_size_limit_raises(read_table, monkeypatch, limit):
    monkeypatch.setattr(f"rankmatch_jax.data.dataset.{limit}", 1)
    with pytest.raises(UserError, match="limit"):
        read_table(CLEAN_CSV)


def test_from_arrays_with_data_frames_and_directories_builds_dataset(read_table, tmp_path):
    frame = pd.DataFrame({"size": [1.5, np.nan, 3], "sex": list("mfm")}, index=list("xyz"))
    dataset = from_arrays(
        frame, pd.Series(["b", "a", None]), unlabeled=frame[["sex", "size"]].set_axis(list("uvw"))
    )
    assert (dataset.ids, dataset.target_names, dataset.has_label.sum()) == (
        list("xyzuvw"),
        ["a", "b"],
        2,
    )
    np.testing.assert_array_equal(dataset.inputs[:3], dataset.inputs[3:])
    files = pd.DataFrame({"path": [str(tmp_path / "img/a.png")]})
    dataset = from_arrays(files, pd.DataFrame({"age": [3]}), unlabeled=tmp_path / "img")
    assert (dataset.modality, dataset.target_names, len(dataset.ids)) == ("image", ["age"], 15)
    with pytest.raises(UserError, match="not votes"):
        from_arrays(np.zeros((6, 1)), np.arange(12).reshape(6, 2) + 50)


def test_read_large_counts_with_distribution_task_gives_votes(tmp_path):
    lines = [
        f"{save_image(tmp_path / f'{n}.png', n).name},{90 + n * n},{70 - 3 * n}" for n in range(8)
    ]
    (tmp_path / "t.csv").write_text("\n".join(["image,yes,no", *lines]))
    dataset = custom.read_custom(DataConfig(file=str(tmp_path / "t.csv"), task="distribution"))
    np.testing.assert_allclose(dataset.targets[0], [90 / 160, 70 / 160])

import shlex

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from rankmatch_jax import UserError, from_arrays, get_config
from rankmatch_jax.data.config import DataConfig, SplitConfig
from rankmatch_jax.data.groups.detection import measure_agreement
from rankmatch_jax.data.readers import custom
from rankmatch_jax.data.splits import assign_splits, compute_split_hashes
from rankmatch_jax.data.summary import describe_dataset
from rankmatch_jax.data.validation import validate_dataset
from rankmatch_jax.experiments import data_loading
from rankmatch_jax.experiments.experiment import create_experiment
from rankmatch_jax.utils import cli

SUBJECT_COUNT = 12
SUBJECT_TARGETS = np.random.default_rng(0).uniform(20, 80, 40)
NOISE = np.random.default_rng(1).uniform(20, 80, (40, 40))


def make_image(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(pixels).resize((48, 36))


def write_table(directory, rows, unlabeled=()):
    """Writes the rows (dicts) to t.csv, and an image for each `image` cell and unlabeled name."""
    for seed, name in enumerate([*(row["image"] for row in rows if "image" in row), *unlabeled]):
        (directory / "img" / name).parent.mkdir(parents=True, exist_ok=True)
        make_image(seed).save(directory / "img" / name)
    lines = [rows[0].keys(), *(row.values() for row in rows)]
    (directory / "t.csv").write_text("\n".join(",".join(map(str, line)) for line in lines))


def read_table(directory, **keys):
    image_directory = str(directory / "img") if (directory / "img").exists() else None
    source = DataConfig(file=str(directory / "t.csv"), dir=image_directory, targets=("y",), **keys)
    return custom.read_custom(source)


def make_rows(agree=True, view_count=2, **templates):
    """Each template is formatted with subject `s`, view `v`, `side` and row index `n`."""
    return [
        {
            name: template.format(s=s, v=v, side=("left", "right")[v % 2], n=view_count * s + v)
            for name, template in templates.items()
        }
        | {"y": SUBJECT_TARGETS[s] + 0.1 * v if agree else NOISE[s, v]}
        for s in range(SUBJECT_COUNT)
        for v in range(view_count)
    ]


def assert_grouped_by_subject(groups, view_count=2):
    by_subject = np.array(groups[: SUBJECT_COUNT * view_count]).reshape(-1, view_count)
    assert (by_subject == by_subject[:, :1]).all()
    assert len(set(by_subject[:, 0]) - {""}) == SUBJECT_COUNT


@pytest.mark.parametrize(
    ("templates", "agree"),
    [
        ({"image": "{n}.png", "patientid": "{s}"}, False),
        ({"image": "{n}.png", "StudyInstanceUID": "1.2.{s}.7"}, False),
        ({"image": "{n}.png", "site_patient_id": "{s}"}, False),
        ({"image": "{n}.png", "id": "{s}"}, False),
        ({"image": "{n}.png", "owner": "x{s}x"}, True),
        ({"image": "5{s}_{side}.png"}, False),
        ({"image": "{side}/5{s}.png"}, False),
        ({"image": "IMG_{s}_jpg.rf.ab{n}.png"}, False),
        ({"image": "Patient{s}/visit{v}/{n}.png"}, False),
        ({"image": "k{s}/{n}.png"}, True),
        ({"image": "{n}_k{s}.png"}, True),
        ({"image": "{s}A{v}.png"}, True),
        ({"x": "{n}.5", "subjectid": "{s}"}, False),
        ({"x": "{n}.5", "tag": "k{s}"}, True),
    ],
    ids=str,
)
def test_detection_hidden_subject_becomes_group(tmp_path, templates, agree):
    write_table(tmp_path, make_rows(agree, **templates))
    dataset = read_table(tmp_path)
    assert_grouped_by_subject(dataset.groups)
    assert [feature.name for feature in dataset.features] == ["x"] * ("x" in templates)
    assert not any(read_table(tmp_path, group_column="none").groups)


@pytest.mark.parametrize(
    "make_row",
    [
        lambda s, v: {"image": f"frame_{4 * s + v:04d}.png", "y": 4 * s + v + 0.5},
        lambda s, v: {"image": f"{'abcd'[v]}at/{s}.png", "y": v + 0.5},
        lambda s, v: {"image": f"{'abcd'[v]}at_{s}.png", "y": v + 0.5},
        lambda s, v: {"image": f"{20 + 3 * s}/{4 * s + v}.png", "y": 20 + 3 * s},
        lambda s, v: {
            "image": f"{4 * s + v}.png",
            "sex": "mf"[s % 2],
            "site": f"s{s}",
            "y": s + 0.5,
        },
        lambda s, v: {"image": f"{4 * s + v}.png", "likes": s, "y": NOISE[s, v]},
        lambda s, v: {"image": f"IMG_202001{10 + s}_{4 * s + v}.png", "y": NOISE[s, v]},
        lambda s, v: {"image": f"batch{s}/{4 * s + v}.png", "y": NOISE[s, v]},
        lambda s, v: {"image": f"{'abcdef'[s // 2]}at/{4 * s + v}.png", "y": 25 * (s // 2)},
        lambda s, v: {"dose": s, "y": s + 0.1 * v},
    ],
)
def test_detection_classes_attributes_and_counters_make_no_groups(tmp_path, make_row):
    write_table(tmp_path, [make_row(s, v) for s in range(SUBJECT_COUNT) for v in range(4)])
    assert not any(read_table(tmp_path).groups)


def test_detection_class_directories_of_many_classes_make_no_groups(tmp_path):
    names = [letter * 3 for letter in "abcdefghij"]
    write_table(tmp_path, [{"image": f"{c}/{c}_{n}.png", "y": c} for c in names for n in range(4)])
    assert not any(read_table(tmp_path).groups)


@pytest.mark.parametrize(
    "templates", [{"image": "k{s}_{v}.png"}, {"image": "{n}.png", "tag": "k{s}"}]
)
def test_detection_ambiguous_candidate_raises_with_working_flags(tmp_path, templates):
    write_table(tmp_path, make_rows(agree=False, **templates))
    with pytest.raises(UserError, match="may be grouped") as error:
        read_table(tmp_path)
    grouped, independent = (
        read_table(tmp_path, **{key.removeprefix("data."): value for key, value in flags.items()})
        for line in str(error.value).splitlines()[1:]
        for flags in [cli.parse_overrides(shlex.split(line.partition(":  ")[2]))]
    )
    assert_grouped_by_subject(grouped.groups)
    assert not any(independent.groups)


def test_detection_few_large_groups_with_agreeing_targets_become_groups(tmp_path):
    rows = [{"image": f"k{n // 15}/{n}.png", "y": SUBJECT_TARGETS[n // 15]} for n in range(90)]
    write_table(tmp_path, rows)
    assert read_table(tmp_path).groups == [f"k{n // 15}" for n in range(90)]


@pytest.mark.parametrize("keys", [{}, {"group_column": "other"}])
@pytest.mark.parametrize("template", ["z{s}.png", "z{n}.png"])
def test_detection_file_in_other_column_follows_its_row(tmp_path, template, keys):
    rows = make_rows(agree=False, image="{n}.png", other=template)
    write_table(tmp_path, rows, sorted({row["other"] for row in rows}))
    dataset = read_table(tmp_path, image_column="image", **keys)
    group_by_id = dict(zip(dataset.ids, dataset.groups, strict=True))
    assert all(
        group_by_id[row["image"]] == group_by_id[f"img/{row['other']}"] != "" for row in rows
    )


@pytest.mark.parametrize("templates", [{}, {"patient_id": "p{s}"}])
def test_detection_unlabeled_file_follows_name_prefix(tmp_path, templates):
    write_table(tmp_path, make_rows(image="k{s}_{v}.png", **templates), ["k3_9.png"])
    groups = read_table(tmp_path).groups
    assert_grouped_by_subject(groups)
    assert groups[-1] == groups[6]


@pytest.mark.parametrize("pattern", [r"q(\d+)x", r"^q\d+", r"img/all/q(\d+)"])
def test_group_pattern_labeled_and_unlabeled_files_share_groups(tmp_path, pattern):
    write_table(tmp_path, make_rows(agree=False, image="all/q{s}x{n}y.png"), ["all/q3xy.png"])
    groups = read_table(tmp_path, group_pattern=pattern).groups
    assert_grouped_by_subject(groups)
    assert groups[-1] == groups[6]


@pytest.mark.parametrize("pattern", ["(", "absent"])
def test_group_pattern_invalid_or_unmatched_raises(tmp_path, pattern):
    write_table(tmp_path, make_rows(image="{n}.png"))
    with pytest.raises(UserError, match="data.group_pattern is .*expected"):
        read_table(tmp_path, group_pattern=pattern)


def test_measure_agreement_independent_zero_inflated_targets_is_rarely_significant():
    generator, group_ids = np.random.default_rng(0), np.arange(24) // 2
    targets = generator.lognormal(size=(100, 24, 1)) * (generator.random((100, 24, 1)) < 0.2)
    assert sum(measure_agreement(group_ids, y)[1] <= 0.002 for y in targets) <= 1


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize("detected", [False, True])
def test_stored_run_reuses_its_groups_without_detection(tmp_path, monkeypatch, in_memory, detected):
    rows = make_rows(image="5{s}_{side}.png")
    write_table(tmp_path, rows)
    keys, data = {"data.file": tmp_path / "t.csv", "data.dir": tmp_path / "img"}, None
    if in_memory:
        paths = [tmp_path / "img" / row["image"] for row in rows]
        keys, data = {}, from_arrays(paths, [row["y"] for row in rows])
    config = get_config("custom", keys | {"model.backbone": "cnn"})
    (tmp_path / "run").mkdir()
    with monkeypatch.context() as patch:
        for module in () if detected else (custom, data_loading):
            patch.setattr(module, "detect_group_rules", lambda *_: [])
        first = create_experiment(config, tmp_path / "run", data)
        first.initialize_directory()
    resumed = create_experiment(config, tmp_path / "run", data)
    assert any(first.validated.dataset.groups) == detected == ("  group: " in first.describe_data())
    assert resumed.validated.dataset.groups == first.validated.dataset.groups
    assert resumed.split_assignment.splits.tolist() == first.split_assignment.splits.tolist()
    assert (
        data_loading.reload_dataset(resumed.run, data=data)[0].dataset.groups
        == first.validated.dataset.groups
    )


@pytest.mark.parametrize("column", ["image", "x"])
def test_detection_data_frame_column_becomes_group(tmp_path, column):
    write_table(tmp_path, make_rows(agree=False, image="{n}.png", x="{n}.5", patientid="{s}"))
    frame = pd.read_csv(tmp_path / "t.csv")
    frame["image"] = [str(tmp_path / "img" / name) for name in frame["image"]]
    data = from_arrays(frame[[column, "patientid"]], frame["y"])
    experiment = create_experiment(get_config("custom"), tmp_path / "run", data)
    assert_grouped_by_subject(experiment.validated.dataset.groups)


def test_validate_dataset_mirrored_and_rotated_images_are_duplicates(tmp_path):
    make_image(0).save(tmp_path / "a.png")
    for method in Image.Transpose:
        make_image(0).transpose(method).save(tmp_path / f"b{method.value}.jpg", quality=95)
    make_image(1).save(tmp_path / "c.png")
    validated = validate_dataset(from_arrays(tmp_path, np.arange(9.0)))
    assert validated.duplicate_ids.tolist() == [0] * 8 + [1]


@pytest.mark.parametrize("decimals", [0, 6])
def test_split_replicates_are_separate_samples_that_added_rows_do_not_move(tmp_path, decimals):
    rows = [
        {"dose": n % 6, "y": y} for n, y in enumerate(np.round(NOISE.flat[:240] / 20, decimals))
    ]
    splits = []
    for row_count in (120, 240):
        write_table(tmp_path, rows[:row_count])
        validated = validate_dataset(read_table(tmp_path, task="regression"))
        splits.append(
            assign_splits(validated.dataset, validated.duplicate_ids, SplitConfig(), 0).splits
        )
    assert splits[0].tolist() == splits[1][:120].tolist()
    test_fractions = (splits[1] == "test").reshape(-1, 6).mean(0)
    assert (test_fractions > 0).all() and (test_fractions < 0.45).all()


def test_validate_dataset_equal_features_and_targets_are_duplicates():
    features, targets = [[1], [1], [1], [2], [2], [3]], [0.5, 0.7, 0.7, 4, 4, 5]
    validated = validate_dataset(from_arrays(features, targets))
    assert validated.duplicate_ids.tolist() == [0, 1, 1, 2, 2, 3]


def compute_test_fraction(numbers):
    names = [*map(str, numbers)]
    return np.mean(compute_split_hashes(names, names) < 0.2)


@pytest.mark.parametrize("start", [0, 1, 70_000])
@pytest.mark.parametrize("step", [1, 2, 10, 55, 100, 144, 500, 987, 1000, 1024, 10_000, 10**6])
def test_split_spaced_group_numbers_test_about_a_fifth(start, step):
    assert 0.1 <= compute_test_fraction(start + step * np.arange(1, 101)) <= 0.3


def test_split_ten_groups_numbered_by_thousands_test_two():
    assert compute_test_fraction(range(1000, 11_000, 1000)) == 0.2


@pytest.mark.parametrize(("age", "is_reported"), [(570, True), (95, False)])
def test_describe_outlying_target_names_its_row(tmp_path, age, is_reported):
    ages = [*NOISE.flat[:49], age]
    write_table(tmp_path, [{"x": n + 0.5, "y": y} for n, y in enumerate(ages)])
    dataset = read_table(tmp_path)
    text = "\n".join(
        describe_dataset(dataset, assign_splits(dataset, np.arange(50), SplitConfig(), 0))
    )
    assert (f"t.csv row 51 has {age} in y" in text) == is_reported

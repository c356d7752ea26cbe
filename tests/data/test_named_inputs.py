"""Several images for a sample, metadata beside images, and the shapes of decoded images."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from rankmatch_jax import UserError, from_arrays
from rankmatch_jax.data import summary
from rankmatch_jax.data.config import SplitConfig
from rankmatch_jax.data.decoding.input_spec import ImageSpec, InputSpec
from rankmatch_jax.data.readers.custom import read_custom
from rankmatch_jax.data.readers.named_inputs import read_model_inputs
from rankmatch_jax.data.samples import Inputs
from rankmatch_jax.data.splits import assign_splits
from rankmatch_jax.data.validation import validate_dataset
from tests.data.table_helpers import follow_hint, make_data_config

ROW_COUNT = 12
PATTERNS = "front/{id}.png,side/{id}.png"


def make_images(count, seed=0, shape=(16, 16)):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape, 3), np.uint8)


@pytest.fixture
def frame(tmp_path):
    """A table of 12 of 14 samples on disk. Samples 1 and 13 have no side view."""
    for seed, view in enumerate(("front", "side")):
        (tmp_path / view).mkdir()
        for index, pixels in enumerate(make_images(ROW_COUNT + 2, seed)):
            if view == "front" or index not in (1, 13):
                Image.fromarray(pixels).save(tmp_path / view / f"{index}.png")
    indices = range(ROW_COUNT)
    return pd.DataFrame(
        {
            "id": indices,
            "front": [f"front/{index}.png" for index in indices],
            "side": ["" if index == 1 else f"side/{index}.png" for index in indices],
            "sex": ["F", "M", ""] * 4,
            "age": [None, *range(31, 42)],
            "mass": np.linspace(1.5, 7, ROW_COUNT),
        }
    )


@pytest.fixture
def read_table(tmp_path):
    def read_table(frame, **settings):
        frame.to_csv(tmp_path / "table.csv", index=False)
        settings = {"file": tmp_path / "table.csv", "dir": tmp_path, "targets": "mass"} | settings
        return read_custom(make_data_config(**settings))

    return read_table


def read_for_model(source, dataset, directory):
    arguments = (dataset.input_spec, dataset.features, dataset.table_schema, [directory])
    return read_model_inputs(source, *arguments)


def test_read_custom_two_file_columns_offers_one_sample_per_row(frame, read_table):
    dataset = follow_hint(read_table, frame)
    assert list(dataset.input_spec.parts) == ["front", "side"]
    assert dataset.ids == list(frame.front) and not dataset.issues
    assert [row[1] is None for row in dataset.inputs] == [i == 1 for i in range(ROW_COUNT)]
    assert sum("is in no row" in issue.message for issue in dataset.excluded) == 3


def test_read_custom_several_patterns_groups_unlisted_files(frame, read_table, tmp_path):
    dataset = read_table(frame[["id", "mass"]], image_pattern=PATTERNS.split(","))
    assert list(dataset.input_spec.parts) == ["front", "side"] and not dataset.issues
    assert dataset.inputs[1] == (tmp_path / "front/1.png", None)
    assert dataset.inputs[ROW_COUNT:] == [
        (tmp_path / "front/12.png", tmp_path / "side/12.png"),
        (tmp_path / "front/13.png", None),
    ]
    inputs = read_for_model(tmp_path, dataset, tmp_path)
    assert dict(zip(inputs.ids, inputs.values, strict=True)) == dict(
        zip(dataset.ids, dataset.inputs, strict=True)
    )


@pytest.mark.parametrize(
    ("cells", "message"),
    [(["front/2.png", "side/typo.png"], "a file is missing"), (["front/typo.png", ""], "missing")],
)
def test_validate_dataset_misspelled_view_raises(frame, read_table, cells, message):
    frame.loc[2, ["front", "side"]] = cells
    with pytest.raises(UserError, match=message):
        validate_dataset(read_table(frame, image_column="front,side"))


def test_validate_dataset_image_shared_across_inputs_joins_samples(frame, read_table):
    frame.loc[2, "side"] = "front/5.png"
    frame.loc[3, "side"] = ""
    duplicate_ids = validate_dataset(read_table(frame, image_column="front,side")).duplicate_ids
    assert duplicate_ids[2] == duplicate_ids[5]
    assert len(set(duplicate_ids)) == ROW_COUNT - 1


def test_read_custom_shared_first_image_gives_unique_ids(frame, read_table):
    frame.loc[3, "front"] = "front/2.png"
    dataset = read_table(frame, image_column="front,side", group_column="none")
    assert dataset.ids[2:4] == ["front/2.png+side/2.png", "front/2.png+side/3.png"]


def test_read_custom_feature_columns_encodes_blanks_as_nan(frame, read_table):
    dataset = read_table(frame, image_column="front", feature_columns="sex,age")
    assert dataset.feature_names == ["sex=f", "sex=m", "age"]
    expected = [[1, 0, np.nan], [0, 1, 31], [np.nan, np.nan, 32]]
    np.testing.assert_array_equal(dataset.feature_vectors[:3], expected)
    assert np.isnan(dataset.feature_vectors[ROW_COUNT:]).all() and len(dataset.ids) > ROW_COUNT


def test_describe_dataset_ignored_columns_names_feature_columns(frame, read_table):
    validated = validate_dataset(
        read_table(frame, image_column="front,side", feature_columns="age")
    )
    assignment = assign_splits(validated.dataset, validated.duplicate_ids, SplitConfig(), seed=0)
    text = "\n".join(summary.describe_dataset(validated.dataset, assignment))
    assert "data.feature_columns" in text and "input 'side': 11 of 12" in text


def test_read_model_inputs_unseen_category_counts_as_missing(frame, read_table, tmp_path, caplog):
    dataset = read_table(frame, image_column="front,side", feature_columns="sex,age")
    frame.loc[1, "sex"], frame.loc[2, ["front", "side"]] = "other", ""
    inputs = read_for_model(frame.iloc[:, ::-1], dataset, tmp_path)
    np.testing.assert_array_equal(inputs.values[1][-1], [np.nan, np.nan, 31])
    assert inputs.values[0][:2] == dataset.inputs[0][:2] and "other" in caplog.text
    assert [(i, e.message) for i, e in inputs.issues.items()] == [(2, "a row has no image")]
    with pytest.raises(UserError, match="no column 'side'"):
        read_for_model(frame.drop(columns="side"), dataset, tmp_path)
    with pytest.raises(UserError, match="expected a table with front, side, sex, age"):
        read_for_model(tmp_path / "front", dataset, tmp_path)


def test_from_arrays_mapping_shares_digests_with_single_inputs():
    front, side = make_images(8), [None, *make_images(7, seed=1)]
    inputs = {"metadata": {"site": list("abababab")}, "front": front, "side": side}
    unlabeled = {"front": make_images(1, 2), "side": [None], "metadata": {"site": ["c"]}}
    validated = validate_dataset(from_arrays(inputs, np.arange(8) / 3, unlabeled=unlabeled))
    indices = np.arange(9)
    spec = validated.fit_input_spec(indices)
    samples = validated.make_samples(indices, indices[:8], spec)
    assert InputSpec.from_json(json.loads(json.dumps(dataclasses.asdict(spec)))) == spec
    assert samples.inputs.get_part("metadata").values[-1].tolist() == [0, 0, 1]
    part = samples.inputs[indices[:2]].get_part("side")
    assert part.is_present.tolist() == [False, True]
    assert part.digests[1] == Inputs.from_values(side[1:2], ImageSpec()).digests[0]
    np.testing.assert_array_equal(part.decode(16)[np.arange(2)], [0 * side[1], side[1]])


def test_from_arrays_data_frame_with_keys_reads_named_inputs(frame, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys = {"image_column": ["front", "side"], "feature_columns": ["age"]}
    dataset = from_arrays(frame[:8], frame.mass[:8], unlabeled=frame[8:], **keys)
    assert list(dataset.input_spec.parts) == ["front", "side", "metadata"]
    assert dataset.feature_vectors[-1] == 41 and dataset.has_label.sum() == 8


def test_from_arrays_mapping_with_unequal_lengths_raises():
    with pytest.raises(UserError, match="expected equal counts"):
        from_arrays({"front": make_images(6), "side": make_images(5)}, np.arange(6.0))


@pytest.mark.parametrize("seed", range(5))
def test_decode_pad_keeps_aspect_ratio(seed):
    height, width = np.random.default_rng(seed).integers(1, 300, 2)
    pixels = ImageSpec(resize="pad").decode(np.zeros((height, width, 3), np.uint8), (32, 48))
    is_image, scale = pixels[..., 0] == 0, min(32 / height, 48 / width)
    assert pixels.shape == (32, 48, 3)
    sides = is_image.any(1).sum(), is_image.any(0).sum()
    np.testing.assert_allclose(sides, (scale * height, scale * width), atol=1)


def test_decode_crop_keeps_center():
    (image,) = make_images(1, shape=(8, 24))
    np.testing.assert_array_equal(ImageSpec(resize="crop").decode(image, 8), image[:, 8:16])


@pytest.mark.parametrize(("shape", "expected"), [((20, 40), False), ((20, 10), True)])
def test_has_varying_aspect_ratios_compares_width_over_height(shape, expected):
    images = [*make_images(4, shape=(10, 20)), *make_images(4, shape=shape)]
    validated = validate_dataset(from_arrays(images, np.arange(8) / 3))
    assert validated.has_varying_aspect_ratios == expected

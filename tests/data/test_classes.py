"""Tables and arrays of classes, ticks and tags, and the splits of rare classes."""

import dataclasses

import numpy as np
import pytest

from rankmatch_jax import UserError, from_arrays
from rankmatch_jax.data.config import SplitConfig
from rankmatch_jax.data.readers import finalize_dataset
from rankmatch_jax.data.readers.custom import read_custom
from rankmatch_jax.data.splits import assign_splits
from rankmatch_jax.data.summary import describe_dataset
from tests.data.table_helpers import follow_hint, make_data_config

NAN = np.nan


@pytest.fixture
def read_table(tmp_path):
    def read_table(content, schema=None, **settings):
        """Reads rows that `/` separates. Without a column `image`, each gets its own file."""
        header, *rows = content.split("/")
        if not header.startswith("image"):
            header, rows = f"image,{header}", [f"{i}.png,{row}" for i, row in enumerate(rows)]
        for row in rows:
            (tmp_path / row.split(",")[0]).touch()
        (tmp_path / "table.csv").write_text("\n".join([header, *rows]))
        return read_custom(make_data_config(file=tmp_path / "table.csv", **settings), schema)

    return read_table


@pytest.mark.parametrize("content", ["pet/cat/dog/cat/", "cat,dog/1,0/0,1/1,0/,"])
def test_read_custom_one_class_per_row_is_classification(read_table, content):
    dataset, votes = read_table(content), read_table(content, task="distribution")
    assert (dataset.task.name, votes.task.name) == ("classification", "distribution")
    np.testing.assert_array_equal(dataset.targets, [[1, 0], [0, 1], [1, 0], [NAN, NAN]])
    np.testing.assert_array_equal(dataset.targets, votes.targets)
    assert read_table(content, dataset.table_schema).task == dataset.task
    assert read_table(content, votes.table_schema).task == votes.task


@pytest.mark.parametrize("content", ["cat,dog/5,0/0,5/5,0", "pet/cat|cat|dog/dog|cat/cat"])
def test_read_custom_several_votes_per_row_is_distribution(read_table, content):
    assert read_table(content).task.name == "distribution"


@pytest.mark.parametrize(
    "content",
    [
        "cat,dog/1,1/0,1/0,0/,/1,0",
        "cat,dog/yes,Yes/no,yes/no,no/,/yes,no",
        "cat,dog/x,X/,x/,/NA,NA/x,",
        "tags/cat|dog/dog//NA/Cat",
        "tags/dog; cat/dog/none//cat",
        'tags/"[""cat"", ""dog""]"/"[""dog""]"/[]//"[""cat""]"',
    ],
)
def test_read_custom_ticks_or_tags_asks_and_reads_independent_labels(read_table, content):
    dataset = follow_hint(read_table, content)
    assert dataset.task.name == "multilabel" and not dataset.issues
    assert [name.lower() for name in dataset.target_names] == ["cat", "dog"]
    np.testing.assert_array_equal(dataset.targets, [[1, 1], [0, 1], [0, 0], [NAN, NAN], [1, 0]])


@pytest.mark.parametrize("content", ["cat,dog/1,1/0,1/1,0", "tags/cat|dog/dog/cat"])
def test_read_custom_ticks_second_hint_reads_votes(read_table, content):
    dataset = follow_hint(read_table, content, hint_index=1)
    np.testing.assert_array_equal(dataset.targets, [[0.5, 0.5], [0, 1], [1, 0]])


def test_read_custom_multilabel_beside_other_columns_offers_tick_columns(read_table):
    dataset = follow_hint(read_table, "age,cat,dog/31,1,1/45,0,/52,0,0", task="multilabel")
    np.testing.assert_array_equal(dataset.targets, [[1, 1], [0, NAN], [0, 0]])


def test_read_custom_shared_words_are_split_only_for_multilabel(read_table):
    content = "grade" + "/good/very good/bad/very bad" * 2
    assert read_table(content).target_names == ["bad", "good", "very bad", "very good"]
    assert read_table(content, task="multilabel").target_names == ["bad", "good", "very"]


def test_read_custom_one_hot_beside_other_columns_offers_classification(read_table):
    dataset = follow_hint(read_table, "age,cat,dog/31,1,0/45,0,1/52,0,1")
    assert (dataset.task.name, dataset.target_names) == ("classification", ["cat", "dog"])


def test_read_custom_invalid_tick_reports_cell(read_table):
    (issue,) = read_table("a,b/1,1/0,-1/0,0", task="multilabel", targets="a,b").issues
    assert "data.missing" in issue.message and issue.location == "table.csv row 3 has '-1'"


def test_read_custom_one_tag_per_row_merges_rows_of_sample(read_table):
    dataset = read_table("image,tag/a.png,cat/a.png,dog/b.png,dog", task="multilabel")
    np.testing.assert_array_equal(dataset.targets, [[1, 1], [0, 1]])


def test_read_custom_classification_takes_majority_and_reports_tie(read_table):
    dataset = read_table("cat,dog/3,1/0,4/2,2", task="classification")
    np.testing.assert_array_equal(dataset.targets[:2], [[1, 0], [0, 1]])
    assert [issue.location for issue in dataset.issues] == ["table.csv row 4"]


def test_finalize_dataset_classification_converts_distributions():
    dataset = from_arrays(np.eye(3), [[3, 1], [0, 4], [NAN, NAN]], task="distribution")
    converted = finalize_dataset(dataset, make_data_config(task="classification"))
    np.testing.assert_array_equal(converted.targets, [[1, 0], [0, 1], [NAN, NAN]])
    with pytest.raises(UserError, match="needs 'distribution'"):
        finalize_dataset(dataset, make_data_config(task="multilabel"))


@pytest.mark.parametrize(
    "targets", [[["a", "b"], [], None], np.array([[1, 1], [0, 0], [NAN, NAN]]), ["a|b", "", None]]
)
def test_from_arrays_multilabel_separates_negative_from_unknown(targets):
    dataset = from_arrays(np.eye(3), targets, task="multilabel")
    np.testing.assert_array_equal(dataset.targets, [[1, 1], [0, 0], [NAN, NAN]])


def test_describe_dataset_classification_names_class_and_counts():
    dataset = from_arrays(np.eye(5), [3, 1, 3, 3, 1], task="classification")
    assignment = assign_splits(dataset, np.arange(5), SplitConfig(test_fraction=0), seed=0)
    assert describe_dataset(dataset, assignment)[1:] == [
        "  first labeled row: 0 has '3'",
        "  training examples: 2 of '1', 3 of '3'",
    ]


@pytest.mark.parametrize("seed", range(10))
def test_assign_splits_rare_classes_stay_in_training(seed):
    labels = np.random.default_rng(seed).permutation([*"aabbcd", *"e" * 94])
    dataset = from_arrays(np.eye(100), labels)
    config = SplitConfig(test_fraction=0.3, num_labeled=20, validation_fraction=0.25)
    for candidate in (config, dataclasses.replace(config, num_labeled=8, validation_fraction=0)):
        assignment = assign_splits(dataset, np.arange(100), candidate, seed)
        counts = dataset.targets[assignment.get_indices("labeled")].sum(0)
        assert counts.min() >= 1 and assignment.counts["test"] > 10
    assert counts.tolist() == [2, 2, 1, 1, 2]

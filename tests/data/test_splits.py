import dataclasses

import numpy as np
import pytest

from rankmatch_jax import UserError, from_arrays
from rankmatch_jax.data.config import SplitConfig
from rankmatch_jax.data.duplicates import label_connected_components
from rankmatch_jax.data.readers.split_file import apply_split_file
from rankmatch_jax.data.splits import assign_splits
from rankmatch_jax.training.sampler import Sampler, get_shuffled_indices


def make_dataset(row_count=200, **options):
    return from_arrays(np.zeros((row_count, 1)), np.arange(row_count), **options)


def get_split_ids(dataset, split_name, seed=1, digests=None, **settings):
    assigned_splits = assign_splits(
        dataset, label_connected_components(digests or dataset.ids), SplitConfig(**settings), seed
    ).splits
    return {
        name
        for name, split in zip(dataset.ids, assigned_splits, strict=True)
        if split == split_name
    }


def test_split_other_seed_or_row_order_keeps_test_set():
    dataset = make_dataset()
    test = get_split_ids(dataset, "test")
    assert len(test) == 37
    assert len(get_split_ids(make_dataset(20_000), "test")) == pytest.approx(4000, rel=0.03)
    assert test == get_split_ids(dataset, "test", seed=7, labeled_fraction=0.1)
    assert test == get_split_ids(dataclasses.replace(dataset, ids=dataset.ids[::-1]), "test")


def test_split_smaller_budget_is_subset_of_larger():
    small, large = (
        get_split_ids(make_dataset(), "labeled", labeled_fraction=f) for f in (0.1, 0.4)
    )
    assert (len(small), len(large)) == (16, 65) and small < large
    assert small != get_split_ids(make_dataset(), "labeled", seed=2, labeled_fraction=0.1)


def test_split_validation_labels_count_against_budget():
    settings = {"num_labeled": 50, "validation_fraction": 0.2}
    validation, labeled = (
        get_split_ids(make_dataset(), r, **settings) for r in ("validation", "labeled")
    )
    assert len(validation) == 10
    assert validation | labeled == get_split_ids(make_dataset(), "labeled", num_labeled=50)


def test_split_development_excludes_test_set():
    used = [
        get_split_ids(make_dataset(), r, development=True) for r in ("labeled", "unlabeled", "test")
    ]
    assert len(used[2]) == 33 and get_split_ids(make_dataset(), "test").isdisjoint(
        set().union(*used)
    )


def test_split_folds_test_each_sample_once():
    folds = [get_split_ids(make_dataset(), "test", folds=10, fold=fold) for fold in range(10)]
    assert [*map(len, folds)] == [20] * 10 and len(set().union(*folds)) == 200


@pytest.mark.parametrize("seed", range(20))
def test_split_duplicates_and_groups_stay_in_one_split(seed):
    rng = np.random.default_rng(seed)
    digests, groups = ([*map(str, rng.integers(0, n, 200))] for n in (900, 400))
    splits = rng.choice(["train", "test"], 200, p=[0.9, 0.1]) if seed % 2 else [""] * 200
    targets = np.where(rng.random(200) < 0.3, np.nan, 1)
    dataset = from_arrays(np.zeros((200, 1)), targets, groups=groups, splits=splits)
    assigned_splits = assign_splits(
        dataset,
        label_connected_components(digests),
        SplitConfig(labeled_fraction=0.5, validation_fraction=0.2),
        seed,
    ).splits
    merged_splits = np.where(assigned_splits == "labeled", "unlabeled", assigned_splits)
    for column in map(np.array, (digests, groups)):
        for value in set(column):
            assert len(set(merged_splits[column == value]) - {"unused"}) <= 1
    assert (assigned_splits[(np.array(splits) == "test") & dataset.has_label] == "test").all()


@pytest.mark.parametrize("seed", range(20))
def test_split_added_rows_and_labels_move_no_row(seed):
    rng = np.random.default_rng(seed)
    digests = [*map(str, rng.integers(0, 2000, 300))]
    groups = [f"person {g}" for g in rng.integers(0, 80, 300)] if seed % 2 else [""] * 300
    names = [f"{n}.jpg" for n in rng.permutation(5000)[:300]]

    def get_train_and_test_ids(row_count, label_count):
        targets = np.where(np.arange(row_count) < label_count, 1.0, np.nan)
        dataset = from_arrays(np.zeros((row_count, 1)), targets, groups=groups[:row_count])
        dataset = dataclasses.replace(dataset, ids=names[:row_count])
        return [
            get_split_ids(dataset, split_name, digests=digests[:row_count])
            for split_name in ("labeled", "test")
        ]

    (train_before, test_before), (train, test) = (
        get_train_and_test_ids(200, 120),
        get_train_and_test_ids(300, 280),
    )
    assert test_before and train_before.isdisjoint(test) and test_before.isdisjoint(train)
    assert len(test_before & test) > 0.8 * len(test_before)


@pytest.mark.parametrize("stem", ["site", "block_", "P", "2024-"])
def test_split_numbered_groups_give_requested_test_size(stem):
    assert (
        30
        <= len(get_split_ids(make_dataset(groups=[f"{stem}{r // 10}" for r in range(200)]), "test"))
        <= 50
    )


def test_split_majority_group_is_never_tested():
    for name in "abcdefghij":
        groups = [name] * 150 + [f"other{row}" for row in range(50)]
        assert min(map(int, get_split_ids(make_dataset(groups=groups), "test"))) >= 150


def test_split_declared_training_rows_are_never_tested():
    assert not get_split_ids(make_dataset(splits=["train"] * 200), "test")
    assert (
        min(map(int, get_split_ids(make_dataset(splits=["train"] * 100 + [""] * 100), "test")))
        >= 100
    )
    assert (
        len(get_split_ids(make_dataset(splits=["train", "test"] * 100), "labeled", test_fraction=0))
        == 200
    )


def test_split_file_assigns_listed_rows(tmp_path):
    def assign_from_file(text, **settings):
        (tmp_path / "s.csv").write_text(text)
        dataset = apply_split_file(
            dataclasses.replace(make_dataset(6), ids=[f"{n}.jpg" for n in "abcdef"]),
            tmp_path / "s.csv",
        )
        return assign_splits(dataset, np.arange(6), SplitConfig(**settings), 1).splits.tolist()

    exported_text = (
        "id,role\na.jpg,test\nb.jpg,labeled\nc.jpg,unlabeled\nd.jpg,labeled\ne.jpg,validation\n"
    )
    assert assign_from_file(exported_text, labeled_fraction=0.1) == [
        "test",
        "labeled",
        "unlabeled",
        "labeled",
        "validation",
        "unused",
    ]
    custom_text = "set;name\nTest;a\ntrain;b\ntrain;c\ntrain;d\ntrain;e\ntest;f\n"
    assert sorted(assign_from_file(custom_text, num_labeled=3)) == ["labeled"] * 3 + [
        "test"
    ] * 2 + ["unlabeled"]
    with pytest.raises(UserError, match="the data lacks.*row 8"):
        assign_from_file(custom_text + "test;z\n")


def test_split_infeasible_budget_raises():
    with pytest.raises(UserError, match="only 163"):
        get_split_ids(make_dataset(), "test", num_labeled=164)
    with pytest.raises(UserError, match="Too few labels"):
        get_split_ids(make_dataset(), "test", labeled_fraction=0.001)


@pytest.mark.parametrize("size", [3, 100, 9000])
def test_shuffled_indices_any_offset_gives_one_permutation_per_epoch(size):
    indices = get_shuffled_indices(size, (1, 0), 0, 4 * 9000)
    assert (np.sort(indices.reshape(-1, size)) == np.arange(size)).all()
    np.testing.assert_array_equal(
        get_shuffled_indices(size, (1, 0), 8000, 20000), indices[8000:20000]
    )


def test_sampler_first_phase_draws_only_labeled_samples():
    sampler = Sampler(np.arange(10), np.arange(10) * 2, np.arange(10, 99), 4, 6, 3, seed=0)
    batch = sampler.get_batches(0, 8)
    assert (batch.unlabeled[:3] < 10).all() and (batch.unlabeled[3:] >= 10).all()
    np.testing.assert_array_equal(batch.targets, 2 * batch.labeled)

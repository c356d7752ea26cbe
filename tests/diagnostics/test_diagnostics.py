import numpy as np
import pytest
from scipy.special import softmax

from rankmatch_jax import UserError, from_arrays, get_config, train
from rankmatch_jax.diagnostics import active_learning, label_errors, learning_curves
from rankmatch_jax.diagnostics.bootstrap import EvaluationSet
from rankmatch_jax.diagnostics.conformal import calibrate_intervals
from rankmatch_jax.diagnostics.ood import fit_ood_detector
from rankmatch_jax.learners.probe import GaussianProcessProbe
from rankmatch_jax.metrics import rating_metrics, row_errors
from rankmatch_jax.models.batching import predict_dataset
from rankmatch_jax.tasks import DISTRIBUTION, REGRESSION
from rankmatch_jax.utils.files import read_csv
from tests.helpers import make_samples


def make_grouped_dataset(task, seed, row_count=900):
    """Makes groups of 5 rows, each with a random effect that its features do not explain."""
    rng, groups = np.random.default_rng(seed), np.arange(row_count) // 5
    x = rng.normal(size=(row_count // 5, 4))[groups] + 0.1 * rng.normal(size=(row_count, 4))
    signal = x[:, :3] + 0.6 * rng.normal(size=(row_count // 5, 3))[groups]
    if task == "regression":
        return from_arrays(x, np.exp(signal[:, 0] / 2), groups=groups)
    return from_arrays(
        x, np.array([rng.multinomial(10, p) for p in softmax(signal, axis=1)]), groups=groups
    )


@pytest.mark.parametrize("task", ["regression", "distribution"])
def test_conformal_intervals_grouped_noise_cover_new_groups(task):
    covered = []
    for seed in range(6):
        data = make_grouped_dataset(task, seed)
        samples = make_samples(data, 200)
        model = GaussianProcessProbe().fit(samples)
        out_of_fold = learning_curves.compute_nested_cv_predictions(
            GaussianProcessProbe(), samples, model.out_of_fold_predictions
        )
        intervals = calibrate_intervals(data.task, data.targets[:200], out_of_fold)
        low, high = intervals.predict_intervals(predict_dataset(model, samples.inputs)[200:], 0.9)
        covered.append(np.mean((low <= data.targets[200:]) & (data.targets[200:] <= high)))
    assert 0.86 < np.mean(covered) < 0.94
    with pytest.raises(UserError, match="needs 999 labels"):
        intervals.predict_intervals(low, 0.999)


def test_confidence_interval_six_groups_covers_true_value():
    rng, hits = np.random.default_rng(0), []
    for _ in range(40):
        errors = rng.uniform(1, 3, 6).repeat(10)[:, None]
        low, high = EvaluationSet(
            REGRESSION, errors, np.arange(6).repeat(10)
        ).compute_confidence_intervals(0 * errors)["mae"]
        hits.append(low < 2 < high and high - low < 2.5)
    assert np.mean(hits) >= 0.88


def test_ood_scores_off_manifold_inputs_exceed_threshold():
    rng = np.random.default_rng(0)
    inliers = rng.normal(size=(600, 3)) @ rng.normal(size=(3, 20))
    compute_scores = fit_ood_detector(inliers[:400], np.arange(400)).compute_ood_scores
    assert (
        np.mean(compute_scores(inliers[400:]) > 0.5) < 0.04
        and compute_scores(inliers.std() * rng.normal(size=(50, 20))).min() > 0.5
    )


@pytest.mark.parametrize("seed", range(3))
def test_ood_scores_in_hellinger_space_detect_weak_activations_of_other_units(seed):
    rng = np.random.default_rng(seed)
    profile, gains = np.geomspace(0.05, 1, 64), rng.lognormal(0, 0.5, (600, 1))
    inliers = gains * profile * rng.gamma(4, size=(600, 64))
    outliers = 0.05 * profile[::-1] * rng.gamma(4, size=(50, 64))
    euclidean, hellinger = (
        fit_ood_detector(inliers[:400], np.arange(400), uses_hellinger).compute_ood_scores
        for uses_hellinger in (False, True)
    )
    assert euclidean(outliers).max() < 0.5 < hellinger(outliers).min()
    assert np.mean(hellinger(inliers[400:]) > 0.5) < 0.04
    assert hellinger(np.zeros((1, 64))) > 0.5


def test_label_error_scores_same_error_increase_with_vote_count():
    targets, predictions = np.array([[1.0, 0]] * 2 + [[0.6, 0.4]] * 5), np.full((7, 2), 0.5)
    one, many, *typical = label_errors.compute_label_error_scores(
        DISTRIBUTION, targets, predictions, np.array([1, 50, *[10] * 5])
    )
    assert many > 3 * one > 3 * max(typical)


def test_select_samples_clustered_data_covers_unlabeled_clusters():
    rng, cluster_ids = np.random.default_rng(0), np.arange(300) % 10
    x = 5 * rng.normal(size=(10, 12))[cluster_ids] + 0.1 * rng.normal(size=(300, 12))
    samples = make_samples(from_arrays(x, cluster_ids + 0.5), 4)
    selected = active_learning.select_samples(GaussianProcessProbe(), samples, samples.unlabeled, 6)
    assert sorted(cluster_ids[selected]) == [4, 5, 6, 7, 8, 9]


def test_suggested_selection_is_nested_and_ignores_hidden_labels(tmp_path):
    def select_labeled(name, count, y):
        config = get_config(
            "custom", {"data.selection": "suggested", "data.num_labeled": count}, recipe="quick"
        )
        train(config, tmp_path / name, data=from_arrays(x, y))
        return {
            int(row)
            for row, split in read_csv(tmp_path / name / "splits.csv")
            if split == "labeled"
        }

    x = np.random.default_rng(0).normal(size=(200, 3))
    small_budget, large_budget = (
        select_labeled("few", 15, x[:, 0]),
        select_labeled("more", 30, x[:, 0]),
    )
    assert len(small_budget) == 15 and small_budget < large_budget == select_labeled(
        "other", 30, np.where(np.isin(range(200), list(large_budget)), x[:, 0], x[:, 1])
    )


def test_learning_curve_extrapolation_matches_doubled_labels():
    rng, ratios = np.random.default_rng(0), []
    for _ in range(4):
        x = rng.normal(size=(900, 6))
        y = (
            np.sin(x[:, :1] * x[:, 1:2])
            + np.cos(x[:, 2:3] + x[:, 3:4])
            + 0.1 * rng.normal(size=(900, 1))
        )
        small_budget, large_budget = (
            make_samples(from_arrays(x, y), count) for count in (100, 200)
        )
        out_of_fold = learning_curves.compute_nested_cv_predictions(
            GaussianProcessProbe(),
            small_budget,
            GaussianProcessProbe().fit(small_budget).out_of_fold_predictions,
        )
        curve = learning_curves.compute_learning_curve(
            GaussianProcessProbe(), small_budget, out_of_fold
        )
        before, after = (
            row_errors("regression", y, predict_dataset(GaussianProcessProbe().fit(s), s.inputs))[
                200:
            ].mean()
            for s in (small_budget, large_budget)
        )
        ratios.append([curve["doubled"] / curve["errors"][-1], after / before])
    estimated, actual = np.mean(ratios, axis=0)
    assert estimated < 0.9 and estimated == pytest.approx(actual, abs=0.15)


def test_rating_metrics_uneven_scale_match_hand_computed_values():
    scores = rating_metrics([[1, 0, 0], [0, 0.5, 0.5]], [[0, 0, 1], [0, 1, 0]], [1, 2, 5])
    assert scores == pytest.approx(
        {"emd": (4 + 1.5) / 2, "rating_mae": (4 + 1.5) / 2, "rating_spearman": -1}
    )

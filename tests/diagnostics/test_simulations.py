"""Seeded simulations of the coverage of intervals, and of baselines on noise."""

import numpy as np
import pytest

from rankmatch_jax import UserError, from_arrays, metrics
from rankmatch_jax.diagnostics import baselines, ensemble_calibration, learning_curves
from rankmatch_jax.diagnostics.bootstrap import EvaluationSet
from rankmatch_jax.diagnostics.conformal import calibrate_intervals
from rankmatch_jax.learners.probe import GaussianProcessProbe
from rankmatch_jax.models.batching import predict_dataset
from rankmatch_jax.models.ensemble import Holdout
from rankmatch_jax.tasks import DISTRIBUTION, REGRESSION
from tests.helpers import make_samples

LINKS = {
    "normal": lambda latent: latent,
    "skewed": np.exp,
    "zero_inflated": lambda latent: 10 * np.maximum(latent - 0.3, 0),
}


def draw_grouped_normal(rng, group_ids, column_count=1):
    """Draws standard normal columns whose intraclass correlation is 0.8."""
    effects = rng.normal(size=(group_ids.max() + 1, column_count))[group_ids]
    return 0.8**0.5 * effects + 0.2**0.5 * rng.normal(size=effects.shape)


def draw_predictions(rng, target_type, group_count, group_size=4):
    """Returns targets, a fixed model's predictions of them, and group ids."""
    group_ids = np.arange(group_count).repeat(group_size)
    signal, noise = 0.5 * draw_grouped_normal(rng, group_ids), draw_grouped_normal(rng, group_ids)
    return LINKS[target_type](signal + noise), LINKS[target_type](signal), group_ids


def compute_coverage(intervals, targets, predictions, mask=...):
    lower, upper = intervals.predict_intervals(predictions, 0.9)
    return ((lower <= targets) & (targets <= upper))[mask].mean()


def compute_width(intervals, predictions):
    lower, upper = intervals.predict_intervals(predictions, 0.9)
    return (upper - lower).mean()


def assert_reaches_level(coverages, level):
    """The mean may fall short of `level` by three standard errors."""
    assert np.mean(coverages) >= level - 3 * np.std(coverages) / len(coverages) ** 0.5


@pytest.mark.parametrize("target_type", LINKS)
@pytest.mark.parametrize("group_count", [10, 20, 50])
def test_prediction_intervals_enough_groups_cover_new_groups(target_type, group_count):
    rng, coverages = np.random.default_rng(0), []
    for _ in range(40):
        intervals = calibrate_intervals(
            REGRESSION, *draw_predictions(rng, target_type, group_count)
        )
        targets, predictions, _ = draw_predictions(rng, target_type, 500, 1)
        coverages.append(compute_coverage(intervals, targets, predictions))
    assert_reaches_level(coverages, 0.9)
    assert np.mean(coverages) < 0.95


@pytest.mark.parametrize("group_count", [1, 3, 8])
def test_prediction_intervals_few_groups_are_withheld(group_count):
    data = draw_predictions(np.random.default_rng(0), "normal", group_count, 25)
    with pytest.raises(UserError, match=f"needs 9 labeled groups .* has {group_count}"):
        calibrate_intervals(REGRESSION, *data).predict_intervals(data[1], 0.9)


def test_prediction_intervals_one_large_group_does_not_set_the_width():
    rng, group_ids = np.random.default_rng(0), np.r_[np.zeros(1000, int), np.arange(1, 50)]
    targets = rng.normal(size=(1049, 1)) * np.where(group_ids, 1, 0.01)[:, None]
    assert (
        compute_width(calibrate_intervals(REGRESSION, targets, 0 * targets, group_ids), 0 * targets)
        > 2.5
    )


def test_prediction_intervals_uninformative_groups_keep_the_ungrouped_width():
    rng, ratios = np.random.default_rng(0), []
    for _ in range(20):
        targets, predictions, _ = draw_predictions(rng, "normal", 100, 1)
        grouped = calibrate_intervals(REGRESSION, targets, predictions, np.arange(100) % 20)
        ungrouped = calibrate_intervals(REGRESSION, targets, predictions)
        ratios.append(compute_width(grouped, predictions) / compute_width(ungrouped, predictions))
    assert np.mean(ratios) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("label_count", [15, 50])
def test_prediction_intervals_outlier_label_keeps_the_width(label_count):
    rng = np.random.default_rng(0)
    predictions = rng.uniform(20, 80, (label_count, 1))
    targets = predictions + 4 * rng.normal(size=predictions.shape)
    expected = compute_width(calibrate_intervals(REGRESSION, targets, predictions), predictions)
    targets[predictions.argmax()] = 570
    actual = compute_width(calibrate_intervals(REGRESSION, targets, predictions), predictions)
    assert actual == pytest.approx(expected, rel=0.25)


def test_prediction_intervals_sparse_votes_cover_nonzero_classes():
    rng = np.random.default_rng(0)
    predictions = rng.dirichlet(np.full(20, 3), 1200)
    targets = rng.multinomial(3, predictions) / 3
    intervals = calibrate_intervals(DISTRIBUTION, targets[:200], predictions[:200])
    targets, predictions = targets[200:], predictions[200:]
    assert 0.87 < compute_coverage(intervals, targets, predictions, targets > 0) < 0.94
    assert compute_coverage(intervals, targets, predictions) >= 0.9


@pytest.mark.parametrize(
    ("weight", "student_std", "label_count", "max_width_ratio"),
    [(1, 0.1, 160, 1.3), (1, 0.1, 28, 2.2), (0.3, 3, 100, 1.5)],
)
def test_ensemble_intervals_follow_the_ensemble_errors(
    weight, student_std, label_count, max_width_ratio
):
    rng, coverages, widths = np.random.default_rng(0), [], []
    ensemble_std = np.hypot(weight * student_std, 1 - weight)
    for _ in range(30):
        targets = 5 * rng.normal(size=(600, 1))
        teacher, student = (targets + s * rng.normal(size=(600, 1)) for s in (1, student_std))
        ensemble, count = weight * student + (1 - weight) * teacher, label_count // 4
        holdout = Holdout(
            targets=targets[:count],
            group_ids=np.arange(count),
            student=student[:count],
            teacher=teacher[:count],
            blend=ensemble[:count],
        )
        intervals = calibrate_intervals(REGRESSION, targets[:label_count], teacher[:label_count])
        intervals = ensemble_calibration.calibrate_ensemble(intervals, weight, holdout)
        coverages.append(compute_coverage(intervals, targets[200:], ensemble[200:]))
        widths.append(compute_width(intervals, ensemble) / (2 * 1.645 * ensemble_std))
    assert_reaches_level(coverages, 0.9)
    assert np.mean(widths) < max_width_ratio


def test_widen_for_ensemble_inaccurate_student_keeps_the_coverage():
    rng = np.random.default_rng(0)
    targets = 5 * rng.normal(size=(1000, 1))
    teacher, ensemble = (targets + std * rng.normal(size=targets.shape) for std in (1, 4))
    intervals = calibrate_intervals(REGRESSION, targets[:200], teacher[:200])
    widened = ensemble_calibration.widen_for_ensemble(
        intervals, teacher[200:500], ensemble[200:500]
    )
    assert compute_coverage(intervals, targets[500:], ensemble[500:]) < 0.5
    assert 0.88 < compute_coverage(widened, targets[500:], ensemble[500:]) < 0.98


@pytest.mark.parametrize(
    ("target_type", "group_count"),
    [("normal", 5), ("skewed", 6), ("skewed", 12), ("zero_inflated", 10)],
)
def test_confidence_intervals_enough_groups_cover_true_values(target_type, group_count):
    rng = np.random.default_rng(0)
    expected = metrics.regression_metrics(*draw_predictions(rng, target_type, 100_000, 1)[:2])
    hits = {name: [] for name in expected}
    for _ in range(50):
        targets, predictions, group_ids = draw_predictions(rng, target_type, 3 * group_count)
        dispersion = EvaluationSet(REGRESSION, targets, group_ids).estimate_dispersion(predictions)
        targets, predictions, group_ids = draw_predictions(rng, target_type, group_count)
        evaluation_set = EvaluationSet(REGRESSION, targets, group_ids)
        for name, (lower, upper) in evaluation_set.compute_confidence_intervals(
            predictions, dispersion=dispersion
        ).items():
            hits[name].append(lower <= expected[name] <= upper)
    for name, covered in hits.items():
        assert len(covered) >= 40, name
        assert np.mean(covered) >= 0.95 - 3 * (0.95 * 0.05 / len(covered)) ** 0.5, name


@pytest.mark.parametrize("group_count", [20, 50])
def test_confidence_intervals_skewed_without_reference_cover_or_are_withheld(group_count):
    rng, miss_counts = np.random.default_rng(0), {"mae": 0, "rmse": 0}
    expected = metrics.regression_metrics(*draw_predictions(rng, "skewed", 100_000, 1)[:2])
    for _ in range(60):
        targets, predictions, group_ids = draw_predictions(rng, "skewed", group_count)
        evaluation_set = EvaluationSet(REGRESSION, targets, group_ids)
        intervals = evaluation_set.compute_confidence_intervals(predictions)
        for name in miss_counts.keys() & intervals.keys():
            miss_counts[name] += not intervals[name][0] <= expected[name] <= intervals[name][1]
    assert max(miss_counts.values()) <= 6
    assert ("mae" in intervals) == (group_count >= 50)


@pytest.mark.parametrize("sizes", [[25], [25] * 3, [1] * 3, [25] * 4, [200, *[2] * 9]])
def test_confidence_intervals_few_groups_are_withheld(sizes):
    group_ids = np.repeat(np.arange(len(sizes)), sizes)
    targets, predictions = np.random.default_rng(0).normal(size=(2, len(group_ids), 1))
    assert (
        EvaluationSet(REGRESSION, targets, group_ids).compute_confidence_intervals(predictions)
        == {}
    )


def test_confidence_intervals_few_rows_stay_within_each_metric_range():
    rng = np.random.default_rng(0)
    maxima = {"kl": 37, "clark": 3**0.5, "canberra": 3, "emd": 2, "rating_mae": 2}
    for _ in range(20):
        targets, predictions = rng.dirichlet(np.full(3, 0.3), (2, 5))
        evaluation_set = EvaluationSet(DISTRIBUTION, targets, np.arange(5), ratings=(1, 2, 3))
        values, intervals = (
            evaluation_set.score(predictions),
            evaluation_set.compute_confidence_intervals(predictions),
        )
        assert "chebyshev" in intervals
        for name, (lower, upper) in intervals.items():
            minimum = -1 if name == "rating_spearman" else 0
            assert minimum <= lower <= values[name] <= upper <= maxima.get(name, 1)


@pytest.mark.parametrize("group_count", [10, 50])
def test_compare_errors_no_effect_rarely_gives_a_verdict(group_count):
    rng, group_ids = np.random.default_rng(0), np.arange(group_count).repeat(5)
    errors = np.exp(draw_grouped_normal(rng, group_ids, 600)).T.reshape(300, 2, -1)
    verdicts = [learning_curves.compare_errors(*pair, group_ids)["verdict"] for pair in errors]
    assert verdicts.count("unclear") >= 0.93 * len(verdicts)
    assert (
        learning_curves.compare_errors(errors[0, 0] + 1, errors[0, 0], group_ids)["verdict"]
        == "helped"
    )


def test_compare_errors_few_groups_withholds_the_verdict():
    result = learning_curves.compare_errors(np.full(80, 2.0), np.ones(80), np.arange(80) % 8)
    assert result["verdict"] == "unclear" and "gain" not in result
    assert "at least 10 groups, and there are 8" in result["withheld"]


@pytest.mark.parametrize("sizes", [[25, 25], [40, 3, 3], [10] * 7, [1, 30, *[2] * 12]])
@pytest.mark.parametrize("fold_count", [2, 4, 8])
def test_folds_any_group_sizes_never_split_a_group(sizes, fold_count):
    group_ids = np.repeat(np.arange(len(sizes)), sizes)
    features = np.random.default_rng(0).normal(size=(len(group_ids), 2))
    folds = make_samples(from_arrays(features, features[:, 0], groups=group_ids)).make_folds(
        fold_count
    )
    assert 2 <= len(folds) <= fold_count
    assert sorted(np.concatenate(folds)) == list(range(len(group_ids)))
    assert sum(len(set(group_ids[fold])) for fold in folds) == len(sizes)


def test_fit_constants_skewed_labels_give_median_and_mean():
    labels = np.array([[0, 1], [0, np.nan], [0, 2], [10, 9], [30, np.nan]])
    constants = REGRESSION.fit_constants(labels)
    assert constants["mae"].tolist() == [0, 2] and constants["mean"].tolist() == [8, 4]
    assert constants["gmean"][0] == 0


@pytest.mark.parametrize("vote_count", [3, 1000])
def test_fit_constants_distributions_beat_other_constants(vote_count):
    rng = np.random.default_rng(0)
    targets = rng.multinomial(vote_count, rng.dirichlet([2, 1, 0.5, 0.3], 200)) / vote_count
    evaluation_set = EvaluationSet(DISTRIBUTION, targets, np.arange(200), ratings=(1, 2, 3, 5))
    constants = DISTRIBUTION.fit_constants(targets, evaluation_set.ratings)
    for constant in constants.values():
        assert constant.min() >= 0 and constant.sum() == pytest.approx(1)
    baseline = baselines.score_constants(evaluation_set.score, constants, targets.shape)
    assert baseline.pop("rating_spearman") == 0
    for other in [targets.mean(0), *targets[:20], *rng.dirichlet([8, 4, 2, 1], 80)]:
        values = evaluation_set.score(np.tile(other, (200, 1)))
        for name, value in baseline.items():
            sign = -1 if name in metrics.HIGHER_IS_BETTER else 1
            assert sign * (values[name] - value) >= -0.01 * value, name


@pytest.mark.parametrize("target_type", LINKS)
def test_probe_noise_features_does_not_beat_the_baseline(target_type):
    rng, ratios = np.random.default_rng(0), []
    for group_count in (3, 10, 50):
        group_ids = np.r_[np.arange(100) % group_count, group_count + np.arange(1000)]
        features = draw_grouped_normal(rng, group_ids, 3)
        targets = LINKS[target_type](draw_grouped_normal(rng, group_ids))
        samples = make_samples(from_arrays(features, targets, groups=group_ids), 100)
        predictions = predict_dataset(
            GaussianProcessProbe(pool_size=0).fit(samples), samples.inputs
        )[100:]
        evaluation_set = EvaluationSet(REGRESSION, targets[100:], group_ids[100:])
        constants = REGRESSION.fit_constants(targets[:100])
        baseline = baselines.score_constants(evaluation_set.score, constants, predictions.shape)
        ratios.append(
            [evaluation_set.score(predictions)[name] / baseline[name] for name in ("mae", "rmse")]
        )
    assert np.mean(ratios, axis=0).min() > 0.97


def test_probe_intervals_noise_features_cover_new_groups():
    rng, coverages, probe = np.random.default_rng(0), [], GaussianProcessProbe(pool_size=0)
    group_ids = np.r_[np.arange(48) % 12, 12 + np.arange(300)]
    for link in [*LINKS.values()] * 2:
        features = draw_grouped_normal(rng, group_ids, 3)
        targets = link(draw_grouped_normal(rng, group_ids))
        samples = make_samples(from_arrays(features, targets, groups=group_ids), 48)
        model = probe.fit(samples)
        out_of_fold = learning_curves.compute_nested_cv_predictions(
            probe, samples, model.out_of_fold_predictions
        )
        intervals = calibrate_intervals(REGRESSION, targets[:48], out_of_fold, group_ids[:48])
        predictions = predict_dataset(model, samples.inputs)[48:]
        coverages.append(compute_coverage(intervals, targets[48:], predictions))
    assert np.mean(coverages) > 0.83

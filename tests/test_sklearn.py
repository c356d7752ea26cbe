import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from rankmatch_jax import UserError
from rankmatch_jax.sklearn import Classifier, DistributionEstimator, MultilabelClassifier, Regressor
from tests.helpers import make_toy_arrays, unpack_tiny_model, write_photo_table


@parametrize_with_checks([Regressor(), DistributionEstimator(), Classifier()])
def test_estimator_passes_sklearn_checks(estimator, check):
    check(estimator)


def test_pipeline_and_grid_search_with_unlabeled_rows_score_well():
    for estimator, task, min_score in (
        (Regressor(), "regression", 0.98),
        (DistributionEstimator(), "distribution", -0.05),
    ):
        x, y = make_toy_arrays(task, 120)
        y[::3] = np.nan
        assert (
            cross_val_score(make_pipeline(StandardScaler(), estimator), x, y, cv=3).min()
            > min_score
        )
    search = GridSearchCV(DistributionEstimator(), {"method": ["knn", "probe"]}, cv=2).fit(x, y)
    assert search.best_params_ == {"method": "probe"}


def test_predict_with_reordered_data_frame_matches_columns_by_name():
    x, y = make_toy_arrays("regression")
    frame = pd.DataFrame({"a": x[:, 0], "direction": np.where(x[:, 1] > 0, "up", "down")})
    model = Regressor().fit(frame, pd.Series(y[:, 0]))
    np.testing.assert_array_equal(model.predict(frame), model.predict(frame[["direction", "a"]]))
    assert model.predict(frame).shape == (200,) and model.score(frame, y) > 0.95


def test_estimator_with_image_paths_fits_and_predicts(tmp_path):
    table = pd.read_csv(write_photo_table(tmp_path, 60))
    files, votes = [tmp_path / name for name in table.pop("image")], table
    model = DistributionEstimator(settings={"model.backbone": unpack_tiny_model(tmp_path)})
    assert cross_val_score(model, files, votes, cv=2).min() > -0.05
    assert model.fit(files, votes).predict(tmp_path / "photos").shape == (60, 3)


@pytest.mark.parametrize("estimator", [Regressor(), DistributionEstimator()])
def test_score_with_reordered_target_columns_matches_by_name(estimator):
    x, y = make_toy_arrays("distribution", 40)
    frame = pd.DataFrame(y, columns=["joy", "anger", "fear"])
    expected = estimator.fit(x, frame).score(x, y)
    assert estimator.score(x, frame[["fear", "joy", "anger"]]) == pytest.approx(expected)
    assert estimator.score(x, y[:, [2, 0, 1]]) < expected - 0.2
    with pytest.raises(UserError, match="rage.*expected.*anger"):
        estimator.score(x, frame.rename(columns={"anger": "rage"}))


@pytest.mark.parametrize("classes", [["joy", "anger", "fear"], [10, 2, -1]])
def test_score_with_class_labels_is_mean_log_probability(classes):
    x, y = make_toy_arrays("distribution", 40)
    labels = np.array(classes, object)[y.argmax(1)]
    model = DistributionEstimator().fit(x, labels)
    columns = [model.target_names_.index(str(label)) for label in labels]
    log_probabilities = np.log(model.predict(x)[np.arange(40), columns])
    for mask in (np.full(40, True), labels == classes[0]):
        expected = log_probabilities[mask].mean()
        assert model.score(x[mask], labels[mask]) == pytest.approx(expected, abs=1e-4)
    labels[0] = None
    assert model.score(x, labels) == pytest.approx(log_probabilities[1:].mean(), abs=1e-4)
    labels[0] = classes[0] * 2
    assert model.score(x, labels) < log_probabilities.mean() - 0.1


def test_classifier_with_unlabeled_rows_predicts_sorted_classes():
    x, y = make_toy_arrays("distribution", 120)
    labels = np.array(["joy", "anger", "fear"], object)[y.argmax(-1)]
    partial_labels = np.where(np.arange(120) % 3, labels, None)
    model = Classifier().fit(x, partial_labels)
    assert model.classes_.tolist() == ["anger", "fear", "joy"]
    np.testing.assert_allclose(model.predict_proba(x).sum(-1), 1, atol=1e-5)
    assert (model.predict(x[::3]) == labels[::3]).mean() > 0.8
    assert (
        model.score(x, partial_labels)
        == (model.predict(x) == labels)[np.arange(120) % 3 > 0].mean()
    )


def test_multilabel_classifier_with_unknown_labels_predicts_independent_labels():
    x, _ = make_toy_arrays("distribution", 120)
    ticks = (x[:, :3] > 0).astype(float)
    partial_ticks = ticks.copy()
    partial_ticks[::3, 0] = partial_ticks[::5] = np.nan
    model = MultilabelClassifier().fit(x, partial_ticks)
    assert (model.predict(x[::5]) == ticks[::5]).mean() > 0.85
    assert model.predict_proba(x)[ticks.all(-1)].sum(-1).min() > 1.5
    assert model.score(x, ticks) == (model.predict(x) == ticks).all(-1).mean()
    assert cross_val_score(model, x, ticks, cv=2, scoring="roc_auc").min() > 0.9

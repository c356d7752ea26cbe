import dataclasses

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.datasets import load_diabetes, load_digits

from rankmatch_jax import from_arrays
from rankmatch_jax.learners import FrozenBackbone
from rankmatch_jax.learners.probe import (
    GaussianProcessProbe,
    gaussian_process,
    kernel_sets,
    links,
    posterior,
    probe,
    zero_shot,
)
from rankmatch_jax.learners.probe.marginal_likelihood import MarginalLikelihood, compute_gram_matrix
from rankmatch_jax.learners.ridge import RidgeLearner
from rankmatch_jax.models.batching import predict_dataset
from rankmatch_jax.models.featurizers import VectorScaler, fit_vector_scaler
from rankmatch_jax.models.probe import InversePowerTransform
from tests.helpers import make_samples, make_toy_arrays, require_pretrained

pytestmark = pytest.mark.usefixtures("direct_convolutions")


def compute_unlabeled_error(learner, inputs, targets, label_count, **options):
    """Fits on the first `label_count` labels, and returns the mean error of the other rows."""
    dataset = from_arrays(inputs, targets, **options)
    samples = make_samples(dataset, label_count)
    predictions = predict_dataset(learner.fit(samples), samples.inputs)
    return dataset.task.compute_row_errors(dataset.targets, predictions)[label_count:].mean()


def make_image_probe(image_size=96, **fields):
    backbone = FrozenBackbone(require_pretrained("resnet18"), image_size)
    return GaussianProcessProbe(encoders=(backbone,), **fields)


def make_noise_images():
    return np.random.default_rng(0).integers(256, size=(110, 32, 32, 3), dtype=np.uint8)


def make_likelihood(rng):
    """Returns the marginal likelihood of 20 rows under all five kernels for vectors."""
    vectors = rng.normal(size=(150, 33))
    kernel_set = kernel_sets.build_kernel_set(
        [fit_vector_scaler(vectors)], vectors, grid_weight=1, neighbor_count=3
    )
    assert len(kernel_set.components) == 5
    features = kernel_set.compute_features(kernel_set.compute_inputs(vectors[:20]))
    return MarginalLikelihood(kernel_set.components, features)


def test_marginal_likelihood_at_prior_mean_equals_gaussian_log_density():
    rng = np.random.default_rng(0)
    likelihood, targets = make_likelihood(rng), rng.normal(size=(20, 2))
    hyperparameters = likelihood.decode_hyperparameters(likelihood.prior_mean)
    features = likelihood.features
    covariance = compute_gram_matrix(likelihood.components, hyperparameters, features, features)
    covariance += hyperparameters.noise_variance * np.eye(20)
    data_fit = np.vdot(targets, np.linalg.solve(covariance, targets)) / 2
    loss, _ = likelihood.compute_loss_and_gradient(likelihood.prior_mean, targets)
    assert loss == pytest.approx(data_fit + np.linalg.slogdet(covariance)[1])


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
def test_marginal_likelihood_gradient_in_every_parameter_equals_finite_differences(
    missing_fraction,
):
    rng = np.random.default_rng(0)
    likelihood, targets = make_likelihood(rng), rng.normal(size=(20, 2))
    targets[rng.random(targets.shape) < missing_fraction] = np.nan
    log_params = likelihood.prior_mean + rng.normal(size=len(likelihood.prior_mean))

    def compute_loss(step):
        return likelihood.compute_loss_and_gradient(log_params + step, targets)[0]

    steps = 1e-5 * np.eye(len(log_params))
    expected = [(compute_loss(step) - compute_loss(-step)) / 2e-5 for step in steps]
    _, gradient = likelihood.compute_loss_and_gradient(log_params, targets)
    np.testing.assert_allclose(gradient, expected, rtol=1e-5, atol=1e-7)


def test_posterior_out_of_fold_predictions_equal_refits_without_each_group(monkeypatch):
    monkeypatch.setattr(posterior, "STUDENT_T_DOF", np.inf)
    rng = np.random.default_rng(0)
    design, targets = rng.normal(size=(30, 8)), rng.normal(size=(30, 2))
    group_ids = rng.integers(0, 14, 30)
    _, predictions = posterior.compute_posterior(design, targets, 0.5, group_ids)
    for mask in (group_ids == group_id for group_id in set(group_ids)):
        train = design[~mask]
        weights = np.linalg.solve(train.T @ train + 0.5 * np.eye(8), train.T @ targets[~mask])
        np.testing.assert_allclose(predictions[mask], design[mask] @ weights, atol=1e-9)


def test_process_cache_is_per_instance_and_depends_only_on_reference_set():
    samples = make_samples(from_arrays(*make_toy_arrays("regression")), 60)
    learner = GaussianProcessProbe()
    process = learner.build_process(samples)
    assert learner.build_process(samples.mask_labels(np.arange(20))) is process
    assert GaussianProcessProbe().build_process(samples) is not process
    assert learner.build_process(samples) is process
    assert learner.build_process(samples.drop_rows(np.arange(20))) is not process
    assert learner == GaussianProcessProbe()


def test_probe_on_diabetes_is_no_worse_than_ridge():
    inputs, targets = load_diabetes(return_X_y=True)
    ridge_error = compute_unlabeled_error(RidgeLearner(), inputs, targets, 100)
    error = compute_unlabeled_error(GaussianProcessProbe(), inputs, targets, 100)
    assert error < 1.05 * ridge_error


def test_ard_with_one_relevant_feature_of_100_has_small_error():
    inputs = np.random.default_rng(0).uniform(-1, 1, (400, 100))
    assert compute_unlabeled_error(GaussianProcessProbe(), inputs, 1 - inputs[:, 7] ** 2, 80) < 0.01


def test_reference_set_with_clustered_inputs_lowers_error():
    rng = np.random.default_rng(0)
    clusters = rng.integers(0, 8, 1500)
    inputs = rng.normal(size=(8, 200))[clusters] + 3 * rng.normal(size=(1500, 200))
    targets = rng.normal(size=8)[clusters]
    error, labeled_only_error = (
        compute_unlabeled_error(GaussianProcessProbe(loss="squared", **fields), inputs, targets, 40)
        for fields in ({}, {"pool_size": 0})
    )
    assert error < 0.7 * labeled_only_error


@pytest.mark.parametrize(("group_size", "is_excluded"), [(20, True), (150, False)])
def test_knn_kernel_excludes_same_group_unless_it_is_the_majority(group_size, is_excluded):
    inputs = np.random.default_rng(0).normal(size=(200, 40))
    inputs[:group_size] += 10
    groups = ["one"] * group_size + [*map(str, range(group_size, 200))]
    samples = make_samples(from_arrays(inputs, inputs[:, 1], groups=groups))
    process = GaussianProcessProbe().build_process(samples)
    features, *_, neighbor_means = process.compute_features(samples, np.arange(group_size))
    assert ((neighbor_means.mean(1) < features.mean() / 2) == is_excluded).all()


@dataclasses.dataclass(frozen=True, eq=False)
class MetadataScaler(VectorScaler):
    """Featurizes images by looking up a metadata vector under each one's digest."""

    metadata: dict

    def featurize(self, inputs):
        return self(np.stack([self.metadata[digest] for digest in inputs.digests]))


def add_metadata(process, samples, metadata, position):
    """Returns `process` with a vector featurizer inserted at index `position`."""
    by_digest = dict(zip(samples.inputs.digests, metadata, strict=True))
    featurizers = list(process.featurizers)
    featurizers.insert(
        position, MetadataScaler(**vars(fit_vector_scaler(metadata)), metadata=by_digest)
    )
    features = gaussian_process.read_features(featurizers, samples, np.arange(len(samples)))
    kernel_set = kernel_sets.build_kernel_set(featurizers, features, 1, neighbor_count=30)
    return dataclasses.replace(process, featurizers=tuple(featurizers), kernel_set=kernel_set)


@pytest.mark.parametrize(("metadata_position", "knn_count"), [(None, 3), (0, 4), (1, 4)])
def test_image_model_with_all_kernels_equals_posterior_mean(metadata_position, knn_count):
    rng = np.random.default_rng(0)
    targets, indices = rng.normal(size=(110, 1)), np.arange(110)
    samples = make_samples(from_arrays(make_noise_images(), targets))
    process = make_image_probe().build_process(samples)
    if metadata_position is not None:
        process = add_metadata(process, samples, rng.normal(size=(110, 32)), metadata_position)
    assert len({kernel.start_column for kernel in process.kernel_set.knn_kernels}) == knn_count
    components, features = process.kernel_set.components, process.compute_features(samples, indices)
    likelihood = MarginalLikelihood(components, features)
    hyperparameters = likelihood.decode_hyperparameters(likelihood.prior_mean)
    fit = process.fit_posterior(samples, indices[:30], targets[:30], hyperparameters)
    model = dataclasses.replace(
        process.make_model([(fit, np.eye(1))]),
        target_transform=InversePowerTransform.make_identity(1),
    )
    gram = compute_gram_matrix(components, hyperparameters, features, fit.inducing_features)
    predictions = predict_dataset(model, samples.inputs)
    np.testing.assert_allclose(predictions, gram @ fit.dual_weights, atol=1e-3)


def test_kernel_set_with_images_and_metadata_learns_nonlinear_metadata_effect(monkeypatch):
    metadata = np.random.default_rng(0).uniform(-1, 1, (110, 12))
    targets = 1 - metadata[:, [7]] ** 2
    samples = make_samples(from_arrays(make_noise_images(), targets), 70)
    learner = make_image_probe()
    process = add_metadata(learner.build_process(samples), samples, metadata, position=1)
    monkeypatch.setattr(GaussianProcessProbe, "build_process", lambda *_: process)
    errors = np.abs(predict_dataset(learner.fit(samples), samples.inputs) - targets)
    assert errors[70:].mean() < 0.1 * targets.std()


def test_model_with_dense_basis_of_earlier_runs_predicts_the_same():
    images = make_noise_images()
    samples = make_samples(from_arrays(images, images.mean((1, 2, 3))), 30)
    model = make_image_probe().fit(samples)
    blocks = [np.zeros((len(model.weights), block.shape[1]), np.float16) for block in model.basis]
    for dense, block, columns in zip(blocks, model.basis, model.basis_columns, strict=True):
        dense[columns] = block
    dense_model = dataclasses.replace(model, basis=np.hstack(blocks), basis_columns=None)
    np.testing.assert_allclose(
        predict_dataset(dense_model, samples.inputs),
        predict_dataset(model, samples.inputs),
        atol=1e-4,
    )


@pytest.mark.parametrize(
    ("task", "has_images", "pool_size"),
    [
        ("regression", True, 3000),
        ("distribution", True, 3000),
        ("regression", True, 0),
        ("multilabel", False, 3000),
    ],
)
def test_refit_predictions_equal_full_fits_and_read_no_holdout_label(
    task, has_images, pool_size, monkeypatch
):
    rng, images = np.random.default_rng(0), make_noise_images()
    means = images.mean((1, 2)) - 127.5
    targets = {"regression": means[:, :2], "distribution": softmax(means, 1)}.get(task, means > 0)
    inputs = images if has_images else np.c_[means, rng.normal(size=(110, 30))]
    groups = [str(index // 3) for index in range(110)]
    options = {"target_names": ["red", "green", "blue"]} if task == "distribution" else {}
    samples = make_samples(
        from_arrays(inputs, 1.0 * targets, task=task, groups=groups, **options), 40
    )
    monkeypatch.setattr(zero_shot.text, "has_text_tower", lambda _: True)
    monkeypatch.setattr(zero_shot.text, "embed_labels", lambda _, x, width: np.eye(len(x), width))
    learner = make_image_probe(pool_size=pool_size) if has_images else GaussianProcessProbe()
    folds = samples.make_folds(2)
    predictions = list(learner.iterate_refit_predictions(samples, folds, folds))
    for fold, actual in zip(folds, predictions, strict=True):
        expected = predict_dataset(learner.fit(samples.mask_labels(fold)), samples.inputs[fold])
        np.testing.assert_allclose(actual, expected, atol=1e-3 * np.ptp(expected))
    changed_targets = samples.targets.copy()
    changed_targets[folds[0]] = changed_targets[folds[0], ::-1]
    changed = learner.iterate_refit_predictions(
        samples.replace_targets(changed_targets), folds, folds
    )
    np.testing.assert_array_equal(next(changed), predictions[0])
    assert not np.allclose(next(changed), predictions[1])


def test_probe_with_zero_grid_weight_reads_no_grid_column():
    images = make_noise_images()
    samples = make_samples(from_arrays(images, images.mean((1, 2, 3))), 30)
    model = make_image_probe(grid_weight=0).fit(samples)
    slices = model.featurizers[0].feature_slices
    grid_start = min(s.columns.start for s in slices if s.statistic == "grid")
    assert model.weights[:grid_start].any() and not model.weights[grid_start:].any()
    assert np.concatenate(model.basis_columns).max() < grid_start


@pytest.mark.parametrize("image_size", [96, 128])
def test_center_kernels_with_centered_subject_lower_error(image_size, monkeypatch):
    cells = np.random.default_rng(0).integers(256, size=(100, 3, 3, 1), dtype=np.uint8)
    images, targets = cells.repeat(32, 1).repeat(32, 2).repeat(3, 3), cells[:, 1, 1, 0] * 1.0
    error = compute_unlabeled_error(make_image_probe(image_size), images, targets, 50)
    monkeypatch.setattr(kernel_sets, "CENTER_RADII", ())
    assert error < 0.9 * compute_unlabeled_error(make_image_probe(image_size), images, targets, 50)


def test_median_calibration_with_zero_inflated_target_lowers_absolute_error():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(600, 3))
    targets = (inputs[:, 0] + rng.normal(size=600) > 1.2) * rng.uniform(0.5, 1, 600)
    mean_error = compute_unlabeled_error(GaussianProcessProbe(loss="squared"), inputs, targets, 150)
    assert compute_unlabeled_error(GaussianProcessProbe(), inputs, targets, 150) < 0.85 * mean_error


def test_binned_head_on_digit_values_lowers_error(monkeypatch):
    inputs, targets = (array[:500] for array in load_digits(return_X_y=True))
    error = compute_unlabeled_error(GaussianProcessProbe(), inputs, targets, 100)
    monkeypatch.setattr(links, "fit_bin_weight", lambda *_: 0.0)
    assert error < 0.9 * compute_unlabeled_error(GaussianProcessProbe(), inputs, targets, 100)


def test_probe_with_linear_target_extrapolates_beyond_label_range():
    inputs = np.random.default_rng(0).normal(size=(200, 3))
    inputs = inputs[np.argsort(np.abs(inputs[:, 0]))]
    assert compute_unlabeled_error(GaussianProcessProbe(), inputs, inputs[:, 0], 100) < 0.02


def test_probe_with_missing_targets_equals_single_target_fits():
    rng = np.random.default_rng(0)
    inputs, digits = (array[:150] for array in load_digits(return_X_y=True))
    targets = np.c_[digits, rng.permutation(10)[digits], inputs[:, 20] + rng.normal(size=150)]
    targets[:, 1:][rng.random((150, 2)) < 0.3] = np.nan
    samples = make_samples(from_arrays(inputs, targets, task="regression"), 80)
    joint_model = GaussianProcessProbe().fit(samples)
    for column in range(3):
        model = GaussianProcessProbe().fit(samples.replace_targets(samples.targets[:, [column]]))
        np.testing.assert_allclose(
            predict_dataset(joint_model, samples.inputs)[:, [column]],
            predict_dataset(model, samples.inputs),
            atol=1e-6,
        )
    assert joint_model.binned_head.blend_weights[:2].min() > 0.3


def test_probe_with_log_normal_target_selects_logarithm():
    inputs = np.random.default_rng(0).normal(size=(300, 3))
    targets = np.exp(1.5 * inputs[:, 0] + 0.2 * inputs[:, 1] * inputs[:, 2])
    model = GaussianProcessProbe().fit(make_samples(from_arrays(inputs, targets), 80))
    assert model.target_transform.power == 0


@pytest.mark.parametrize("row_index", [5, 150])
def test_probe_with_one_input_outlier_barely_changes_predictions(row_index):
    inputs, targets = make_toy_arrays("regression")
    corrupted = inputs.copy()
    corrupted[row_index, 0] = 999_999
    queries = make_samples(from_arrays(inputs, targets)).inputs
    expected, actual = (
        predict_dataset(
            GaussianProcessProbe().fit(make_samples(from_arrays(x, targets), 60)), queries
        )
        for x in (inputs, corrupted)
    )
    assert np.abs(actual - expected).mean() < 0.05 * targets.std()


def test_probe_with_fewer_inducing_points_than_labels_approximates_exact_error(monkeypatch):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(1500, 4))
    targets = np.sin(2 * inputs[:, 0]) + inputs[:, 1] + 0.7 * rng.normal(size=1500)
    monkeypatch.setattr(probe, "MAX_TUNING_LABELS", 150)
    exact_error = compute_unlabeled_error(GaussianProcessProbe(), inputs, targets, 900)
    monkeypatch.setattr(gaussian_process, "MAX_DESIGN_VALUES", 1)
    error = compute_unlabeled_error(GaussianProcessProbe(), inputs, targets, 900)
    assert exact_error != error == pytest.approx(exact_error, rel=0.02)


def test_probe_with_ordinal_class_names_lowers_error():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(600, 5))
    expected = softmax(-((np.arange(9) - 4 - 1.5 * inputs[:, :1]) ** 2) / 4, axis=1)
    targets = np.vstack([[rng.multinomial(2, row) / 2 for row in expected[:60]], expected[60:]])
    ordinal_error, nominal_error = (
        compute_unlabeled_error(GaussianProcessProbe(), inputs, targets, 60, target_names=names)
        for names in (list("012345678"), list("abcdefghi"))
    )
    assert ordinal_error < 0.97 * nominal_error


@pytest.mark.parametrize(
    ("class_names", "expected"),
    [
        (["votes_joy", "votes_deepFear"], ["joy", "deep fear"]),
        (["c1", "c2"], []),
        (["malignancy_1", "malignancy_2"], []),
        (["1", "2"], []),
    ],
)
def test_class_prompts_are_the_distinguishing_words_or_empty(class_names, expected):
    assert zero_shot.make_class_prompts(class_names) == expected


@pytest.mark.usefixtures("optimized_compilation")
def test_zero_shot_logits_with_color_names_lower_error():
    rng, names = np.random.default_rng(0), ["red", "green", "blue", "yellow", "purple", "white"]
    colors = np.array(
        [[220, 0, 0], [0, 160, 0], [0, 0, 220], [240, 230, 0], [130, 0, 150], [245, 245, 245]]
    )
    classes = np.r_[np.arange(6), 0, 1, rng.integers(0, 6, 16)]
    images = (colors[classes, None, None] + rng.integers(0, 10, (24, 4, 4, 3))).astype(np.uint8)
    encoders = (FrozenBackbone(require_pretrained("siglip2_base"), 96),)
    error, error_without_text = (
        compute_unlabeled_error(learner, images, np.eye(6)[classes], 8, target_names=names)
        for learner in (
            GaussianProcessProbe(encoders),
            GaussianProcessProbe(encoders, use_text_prior=False),
        )
    )
    assert error < 0.7 * error_without_text

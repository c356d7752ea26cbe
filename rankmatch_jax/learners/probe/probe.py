"""The learner that fits a Gaussian process to the targets of any task."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import ClassVar, Literal

import numpy as np
from scipy import special

from rankmatch_jax.data.samples import Samples
from rankmatch_jax.learners.frozen_backbone import FrozenBackbone, fit_featurizers
from rankmatch_jax.learners.learner import Learner
from rankmatch_jax.learners.probe import gaussian_process, links, zero_shot
from rankmatch_jax.learners.probe.gaussian_process import GaussianProcess, read_features
from rankmatch_jax.learners.probe.kernel_sets import build_kernel_set
from rankmatch_jax.learners.probe.marginal_likelihood import (
    MIN_CATEGORICAL_NOISE_VARIANCE,
    MIN_NOISE_VARIANCE,
    KernelHyperparameters,
    MarginalLikelihood,
    compute_gram_matrix,
)
from rankmatch_jax.learners.probe.precomputed import precompute_process
from rankmatch_jax.learners.probe.targets import (
    MAX_SEPARATE_TARGETS,
    apply_power_transform,
    group_target_columns,
    standardize_targets,
)
from rankmatch_jax.models.batching import iterate_chunks, predict_dataset
from rankmatch_jax.models.kernels import KernelInputs
from rankmatch_jax.models.probe import BinnedRegressionHead, InversePowerTransform, ProbeModel
from rankmatch_jax.tasks import TASKS
from rankmatch_jax.utils import cache
from rankmatch_jax.utils.blas_threads import limit_blas_threads

# Bounds on the labels that hyperparameter optimization uses. The posterior uses all labels.
MIN_TUNING_LABELS, MAX_TUNING_LABELS = 5, 600


@dataclasses.dataclass(frozen=True)
class GaussianProcessProbe(Learner):
    """A Gaussian process whose kernel is a sum, weighted by the marginal likelihood.

    An instance caches the kernel set of its latest reference set, so use one instance for refits
    that change only the labels.

    Attributes:
      encoders: The backbones for images or volumes; empty for vectors.
      pool_size: The maximum size of the reference set, which is drawn from all training rows. With
        0 it is drawn from the labeled rows, and the PCA, CCA and neighbor kernels are omitted.
      neighbor_count: The maximum number of neighbors in the nearest-neighbor kernels.
      grid_weight: The prior weight of the encoders' patch grids.
      use_text_prior: Whether to add zero-shot logits from the class names.
      loss: For regression, "absolute" predicts the conditional median and "squared" the mean.
      compress_targets: Whether a positive target may be fitted as its square root or logarithm.
    """

    tasks: ClassVar[tuple[str, ...]] = tuple(TASKS)

    encoders: tuple[FrozenBackbone, ...] = ()
    pool_size: int = 3000
    neighbor_count: int = 30
    grid_weight: float = 1.0
    use_text_prior: bool = True
    loss: Literal["absolute", "squared"] = "absolute"
    compress_targets: bool = True

    @property
    def probe(self) -> "GaussianProcessProbe":
        return self

    @functools.cached_property
    def _process_cache(self) -> dict[str, GaussianProcess]:
        """The latest process, by the hash of its reference set."""
        return {}

    def copy_cache_from(self, other: "GaussianProcessProbe | None") -> None:
        """Reuses the kernel set that `other` has cached, if it has the same settings."""
        if other is not None and other == self:
            self._process_cache.update(other._process_cache)

    def select_reference_set(self, samples: Samples) -> np.ndarray:
        """Returns the indices of the rows from which the kernel set is built."""
        if not self.pool_size:
            return samples.subsample_indices(samples.labeled, gaussian_process.MAX_INDUCING_POINTS)
        return samples.subsample_indices(np.arange(len(samples)), self.pool_size)

    def build_process(self, samples: Samples) -> GaussianProcess:
        """Returns the prior for the reference set of `samples`, cached if that is unchanged."""
        indices = self.select_reference_set(samples)
        inputs, group_ids = samples.inputs[indices], samples.group_ids[indices]
        key = cache.hash_values([inputs.input_spec, group_ids.tolist(), *inputs.digests])
        if key not in self._process_cache:
            self._process_cache.clear()
            featurizers = fit_featurizers(self.encoders, inputs)
            features = read_features(featurizers, samples, indices)
            neighbor_count = self.neighbor_count if self.pool_size else None
            self._process_cache[key] = GaussianProcess(
                featurizers=featurizers,
                kernel_set=build_kernel_set(
                    featurizers, features, self.grid_weight, neighbor_count
                ),
                reference_group_ids=group_ids,
            )
        return self._process_cache[key]

    def _optimize_hyperparameters(
        self,
        process: GaussianProcess,
        samples: Samples,
        indices: np.ndarray,
        columns: Sequence[int],
    ) -> tuple[KernelHyperparameters, float]:
        """Returns the best hyperparameters and power transform for some target columns."""
        targets = samples.targets[indices][:, columns]
        is_compressible = len(columns) == 1 and 0 < 2 * targets.min() < targets.max()
        indices = samples.subsample_indices(indices, MAX_TUNING_LABELS)
        targets = samples.targets[indices][:, columns]
        features = process.compute_features(samples, indices)
        is_categorical = samples.task.is_categorical
        min_noise = MIN_CATEGORICAL_NOISE_VARIANCE if is_categorical else MIN_NOISE_VARIANCE
        likelihood = MarginalLikelihood(process.kernel_set.components, features, min_noise)
        if not (samples.task.is_regression and self.compress_targets and is_compressible):
            power = 0.5 if samples.task.is_distribution else 1
            standardized, _ = standardize_targets(samples.task, targets**power)
            return likelihood.optimize_hyperparameters(standardized), power
        losses, candidates = [], []
        for power in (1, 0.5, 0):
            transformed = apply_power_transform(targets, power)
            standardized, scale = standardize_targets(samples.task, transformed)
            hyperparameters = likelihood.optimize_hyperparameters(standardized)
            log_jacobian = np.log((power or 1) * targets ** (power - 1) / scale).sum()
            losses.append(hyperparameters.negative_log_posterior - log_jacobian)
            candidates.append((hyperparameters, power))
            if losses[-1] > losses[0]:
                break
        return candidates[np.argmin(losses)]

    def _fit_distribution(self, process: GaussianProcess, samples: Samples) -> ProbeModel:
        """Regresses the square roots of the distributions, and fits a softmax link.

        The link weights that fit, its second difference along a rating scale, and zero-shot logits.
        """
        indices, identity = samples.labeled, np.eye(len(samples.target_names))
        distributions, class_count = samples.targets[indices], len(identity)
        targets, scale = standardize_targets(samples.task, np.sqrt(distributions))
        hyperparameters, _ = self._optimize_hyperparameters(
            process, samples, indices, range(class_count)
        )
        fit = process.fit_posterior(samples, indices, targets, hyperparameters)
        mixing_matrices, priors = [scale * identity], [links.SQRT_WEIGHT_PRIOR]
        if samples.task.is_categorical:
            mixing_matrices[0] *= links.compute_class_gains(distributions)
        if len(samples.ratings):
            adjacency = np.eye(class_count, k=1) + np.eye(class_count, k=-1)
            mixing_matrices.append(scale * (adjacency - 2 * identity))
            priors.append((0, 1))
        logit_sets = [fit.out_of_fold_predictions @ matrix for matrix in mixing_matrices]
        prompts = zero_shot.make_class_prompts(samples.target_names) if self.use_text_prior else []
        classifiers = zero_shot.build_text_classifiers(self.encoders, process, prompts)
        if classifiers:
            chunks = iterate_chunks(len(indices), gaussian_process.ROW_CHUNK_SIZE)
            batches = (process.compute_inputs(samples, indices[chunk]) for chunk in chunks)
            logits = [[classifier(inputs) for classifier in classifiers] for inputs in batches]
            logit_sets += list(np.concatenate(logits, axis=1))
            priors += [zero_shot.TEXT_WEIGHT_PRIOR] * len(classifiers)
        weights, bias = links.fit_logit_mixture(distributions, logit_sets, priors)
        fit_weights, text_weights = np.split(weights, [len(mixing_matrices)])
        model = process.make_model(
            fits=[(fit, np.tensordot(fit_weights, mixing_matrices, 1))],
            extra_terms=[
                classifier.apply_coefficients(weight * identity)
                for classifier, weight in zip(classifiers, text_weights, strict=True)
            ],
        )
        out_of_fold = special.softmax(np.tensordot(weights, logit_sets, 1) + bias, axis=-1)
        return dataclasses.replace(
            model, bias=model.bias + bias, out_of_fold_predictions=out_of_fold
        )

    def _fit_multilabel(self, process: GaussianProcess, samples: Samples) -> ProbeModel:
        """Regresses each set of columns from `group_target_columns`, and fits sigmoid links."""
        targets = samples.targets[samples.labeled]
        identity, fits = np.eye(targets.shape[1]), []
        biases, logits = np.zeros(len(identity)), np.full(targets.shape, np.nan)
        for columns in group_target_columns(targets):
            row_mask = ~np.isnan(targets[:, columns]).all(1)
            indices, labels = samples.labeled[row_mask], targets[row_mask][:, columns]
            hyperparameters, _ = self._optimize_hyperparameters(process, samples, indices, columns)
            standardized, _ = standardize_targets(samples.task, labels)
            fit = process.fit_posterior(samples, indices, standardized, hyperparameters)
            slopes, biases[columns] = links.fit_sigmoid_links(labels, fit.out_of_fold_predictions)
            fits.append((fit, slopes[:, None] * identity[columns]))
            logits[np.ix_(row_mask, columns)] = slopes * fit.out_of_fold_predictions
        model = process.make_model(fits)
        return dataclasses.replace(
            model,
            bias=model.bias + biases,
            is_multilabel=True,
            out_of_fold_predictions=special.expit(logits + biases),
        )

    def _fit_regression(self, process: GaussianProcess, samples: Samples) -> ProbeModel:
        """Fits each set of columns from `group_target_columns`, and then the decision rule."""
        targets = samples.targets[samples.labeled]
        observed_mask, target_count = ~np.isnan(targets), targets.shape[1]
        transform, head = InversePowerTransform.make_identity(target_count), None
        if target_count <= MAX_SEPARATE_TARGETS:
            head = BinnedRegressionHead(
                bin_centers=np.zeros((target_count, links.BIN_COUNT)),
                blend_weights=np.zeros(target_count),
            )
        identity = np.eye(target_count + (head.bin_centers.size if head else 0))
        fits, latents = [], np.full((len(targets), len(identity)), np.nan)
        for columns in group_target_columns(targets):
            row_mask = observed_mask[:, columns].any(1)
            indices = samples.labeled[row_mask]
            hyperparameters, power = self._optimize_hyperparameters(
                process, samples, indices, columns
            )
            transformed = apply_power_transform(targets[row_mask][:, columns], power)
            latent_targets, scale = standardize_targets(samples.task, transformed)
            minimum, maximum = np.nanmin(transformed, axis=0), np.nanmax(transformed, axis=0)
            transform.offset[columns] = np.nanmean(transformed, axis=0)
            transform.scale[columns], transform.power[columns] = scale, power
            transform.upper_bound[columns] = maximum + (maximum - minimum) / 2
            column, output_indices = columns[0], list(columns)
            if head:
                head.bin_centers[column], logits = links.compute_bin_logits(latent_targets[:, 0])
                latent_targets = np.hstack([latent_targets, logits])
                first_bin = target_count + column * links.BIN_COUNT
                output_indices += range(first_bin, first_bin + links.BIN_COUNT)
            fit = process.fit_posterior(
                samples, indices, latent_targets, hyperparameters, len(columns)
            )
            if head:
                head.blend_weights[column] = links.fit_bin_weight(
                    head.bin_centers[column], fit.out_of_fold_predictions, latent_targets[:, 0]
                )
            fits.append((fit, identity[output_indices]))
            latents[np.ix_(row_mask, output_indices)] = fit.out_of_fold_predictions
        predictions = transform(np.nan_to_num(head(latents) if head else latents))
        calibration = None
        if self.loss == "absolute" and target_count <= links.MAX_CALIBRATED_TARGETS:
            calibration = links.fit_median_calibration(predictions, targets)
            predictions = calibration(predictions)
        return dataclasses.replace(
            process.make_model(fits),
            target_transform=transform,
            median_calibration=calibration,
            binned_head=head,
            out_of_fold_predictions=np.where(observed_mask, predictions, np.nan),
        )

    def _fit_task(self, process: GaussianProcess, samples: Samples) -> ProbeModel:
        fit_task = self._fit_regression if samples.task.is_regression else self._fit_multilabel
        if samples.task.is_distribution:
            fit_task = self._fit_distribution
        with limit_blas_threads(len(samples.labeled) <= MAX_TUNING_LABELS):
            return fit_task(process, samples)

    def fit(self, samples: Samples) -> ProbeModel:
        """Optimizes the hyperparameters, and returns the posterior mean with its link."""
        return self._fit_task(self.build_process(samples), samples)

    def iterate_refit_predictions(
        self, samples: Samples, holdouts: Sequence[np.ndarray], queries: Sequence[np.ndarray]
    ) -> Iterator[np.ndarray]:
        """Refits the probe without each set of labels, as `fit(samples.mask_labels(holdout))` does.

        With at most `MAX_TUNING_LABELS` labels, refits with one reference set share Gram matrices.

        Args:
          samples: The training rows.
          holdouts: For each refit, the indices of the rows whose labels it does not read.
          queries: For each refit, the indices of the labeled rows that it predicts.

        Yields:
          Each refit's predictions, `[query rows, targets]`.
        """
        previous_process = None
        for holdout, indices in zip(holdouts, queries, strict=True):
            training = samples.mask_labels(holdout)
            if len(samples.labeled) > MAX_TUNING_LABELS:
                yield predict_dataset(self.fit(training), samples.inputs[indices])
                continue
            if (process := self.build_process(training)) is not previous_process:
                precomputed = precompute_process(process, training, samples.labeled)
                previous_process = process
            yield precomputed.predict_rows(self._fit_task(precomputed, training), indices)

    def fit_hyperparameters(self, samples: Samples) -> KernelHyperparameters:
        """Returns the hyperparameters for the most often observed targets.

        With fewer than `MIN_TUNING_LABELS` labels, they are their prior medians.
        """
        process = self.build_process(samples)
        if len(samples.labeled) >= MIN_TUNING_LABELS:
            indices, columns = samples.select_most_observed()
            return self._optimize_hyperparameters(process, samples, indices, columns)[0]
        kernel_set = process.kernel_set
        first_row = KernelInputs(*(array[:1] for array in kernel_set.reference[:2]))
        likelihood = MarginalLikelihood(
            kernel_set.components, kernel_set.compute_features(first_row)
        )
        return likelihood.decode_hyperparameters(likelihood.prior_mean)

    def compute_covariance(self, samples: Samples, indices: np.ndarray) -> tuple[np.ndarray, float]:
        """Computes the prior covariance of some rows, with the result of `fit_hyperparameters`.

        Returns:
          The `[rows, rows]` kernel matrix and the noise variance.
        """
        process = self.build_process(samples)
        components = process.kernel_set.components
        features = process.compute_features(samples, indices)
        hyperparameters = self.fit_hyperparameters(samples)
        gram = compute_gram_matrix(components, hyperparameters, features, features)
        return gram, hyperparameters.noise_variance

    def compute_log_bayes_factor(
        self, samples: Samples, indices: np.ndarray, features: np.ndarray
    ) -> float:
        """Measures how well some features explain the labels.

        Args:
          samples: The training samples.
          indices: Labeled rows, `[rows]`.
          features: Encoder outputs for these rows, possibly augmented, `[rows, feature_dim]`.

        Returns:
          The log Bayes factor of the linear kernels on `features` against pure noise.
        """
        targets = samples.targets[indices][:, samples.select_most_observed()[1]]
        power = 0.5 if samples.task.is_distribution else 1
        featurizers = self.build_process(samples).featurizers
        kernel_set = build_kernel_set(featurizers, features, self.grid_weight, neighbor_count=None)
        blocks = kernel_set.compute_features(kernel_set.reference)
        likelihood = MarginalLikelihood(kernel_set.components, blocks)
        standardized, _ = standardize_targets(samples.task, targets**power)
        return likelihood.compute_log_bayes_factor(standardized)

"""Optimizes kernel weights, ARD weights and the noise variance by the marginal likelihood."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize

from rankmatch_jax.learners.probe.components import KernelComponent, make_linear_component
from rankmatch_jax.learners.probe.missing import compute_inverse_root, group_columns_by_missing_rows
from rankmatch_jax.utils.blas_threads import limit_blas_threads

# The prior on the log hyperparameters, for targets of unit variance. It is Gaussian, except for the
# ARD weights, whose Student's t prior lets a few of them grow large.
PRIOR_SIGNAL_VARIANCE, PRIOR_NOISE_VARIANCE = 0.7, 0.25
PRIOR_INVERSE_SQUARED_LENGTHSCALE = 0.5
LOG_WEIGHT_PRIOR_STD = 2.5
LOG_NOISE_PRIOR_STD = 2.0
LOG_LENGTHSCALE_PRIOR_STD = 1.5
LOG_ARD_PRIOR_SCALE = 0.7
STUDENT_T_DOF = 2.0
MIN_NOISE_VARIANCE = 1e-5
# Without this bound, ARD fits 0/1 targets exactly with a few columns on which rows coincide.
MIN_CATEGORICAL_NOISE_VARIANCE = 0.1
MIN_MULTISTART_ARD_COUNT = 10


class KernelHyperparameters(NamedTuple):
    """The hyperparameters of a kernel set.

    Attributes:
      weights: The weight of each component, `[components]`.
      scales: For each component, the multiplier of its squared features, `[]` or `[features]`.
      noise_variance: The variance of the observation noise.
      negative_log_posterior: The value of the objective, if these are its optimum.
    """

    weights: np.ndarray
    scales: list[np.ndarray]
    noise_variance: float
    negative_log_posterior: float = 0.0


def compute_gram_matrix(
    components: Sequence[KernelComponent],
    hyperparameters: KernelHyperparameters,
    first: Sequence[np.ndarray],
    second: Sequence[np.ndarray],
) -> np.ndarray:
    """Computes `1 + sum_i weight_i k_i(first, second)`, where 1 models the unknown mean.

    Args:
      components: The summands `k_i`.
      hyperparameters: Their weights and scales.
      first: Each component's features, `[first_rows, features]`.
      second: Each component's features, `[second_rows, features]`.

    Returns:
      `[first_rows, second_rows]`.
    """
    gram = np.ones((len(first[0]), len(second[0])))
    for index, component in enumerate(components):
        weight, scale = hyperparameters.weights[index], hyperparameters.scales[index]
        gram += weight * component.kernel.compute_gram(first[index], second[index], scale)
    return gram


def _marginalize_missing(
    precision: np.ndarray, targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray | float, float]:
    """Computes the terms that turn the likelihood of all cells into that of the observed cells.

    Args:
      precision: The inverse of the kernel matrix plus noise, `[rows, rows]`.
      targets: `[rows, columns]`, NaN where missing.

    Returns:
      `targets` with conditional means in the missing cells; the amount to subtract from the
      columns' summed precision matrices; and the amount to add to their summed log determinants.
    """
    if not np.isnan(targets).any():
        return targets, 0.0, 0.0
    imputed, correction, log_determinant = np.nan_to_num(targets), np.zeros_like(precision), 0.0
    factors = list[np.ndarray]()
    groups = group_columns_by_missing_rows(targets)
    for count, (columns, missing) in enumerate(groups, 1):
        inverse_root, block_log_determinant = compute_inverse_root(precision[missing][:, missing])
        factor = inverse_root.T @ precision[missing]
        imputed[missing[:, None], columns] = -inverse_root @ (factor @ imputed[:, columns])
        log_determinant += len(columns) * block_log_determinant
        factors.append(len(columns) ** 0.5 * factor)
        if count == len(groups) or sum(map(len, factors)) >= len(targets):  # Bounds the memory.
            stacked, factors = np.vstack(factors), []
            correction += stacked.T @ stacked
    return imputed, correction, log_determinant


class MarginalLikelihood:
    """The marginal likelihood of a kernel set on fixed inputs, times the hyperparameters' prior.

    The parameter vector `log_params` holds the logarithms of the component weights, the noise
    variance, one inverse squared lengthscale, and the ARD weights, in that order.

    Args:
      components: The summands of the kernel.
      features: Each component's features, `[rows, features]`.
      min_noise_variance: Is added to the noise variance in `log_params`.
    """

    def __init__(
        self,
        components: Sequence[KernelComponent],
        features: Sequence[np.ndarray],
        min_noise_variance: float = MIN_NOISE_VARIANCE,
    ) -> None:
        self._min_noise_variance = min_noise_variance
        self.components, self.features = components, features
        count = len(components)
        self._noise_index, self._lengthscale_index = count, count + 1
        self._ard_slice = slice(count + 2, None)
        ard_indices = [c.ard_indices for c in components if c.ard_indices is not None]
        self._ard_count = max((indices.max() + 1 for indices in ard_indices), default=0)
        weights = np.array([component.prior_weight for component in components])
        weights = PRIOR_SIGNAL_VARIANCE * weights / weights.sum()
        log_medians = np.log([*weights, PRIOR_NOISE_VARIANCE, PRIOR_INVERSE_SQUARED_LENGTHSCALE])
        self.prior_mean = np.pad(log_medians, (0, self._ard_count))
        self._prior_scale = np.repeat(
            [
                LOG_WEIGHT_PRIOR_STD,
                LOG_NOISE_PRIOR_STD,
                LOG_LENGTHSCALE_PRIOR_STD,
                LOG_ARD_PRIOR_SCALE,
            ],
            [count, 1, 1, self._ard_count],
        )
        scales = self.decode_hyperparameters(self.prior_mean).scales
        is_constant = [c.ard_indices is None and not c.kernel.has_lengthscale for c in components]
        self._constant_indices = [i for i in range(count) if is_constant[i]]
        self._variable_indices = [i for i in range(count) if not is_constant[i]]
        constant_grams = [
            components[index].kernel.compute_gram(features[index], features[index], scales[index])
            for index in self._constant_indices
        ]
        self._constant_grams = np.reshape(constant_grams, (-1, len(features[0]) ** 2))

    def decode_hyperparameters(self, log_params: np.ndarray) -> KernelHyperparameters:
        """Converts the parameter vector to hyperparameters."""
        params, scales = np.exp(log_params), []
        for component in self.components:
            scale = params[self._lengthscale_index] if component.kernel.has_lengthscale else 1.0
            if component.ard_indices is not None:
                scale = scale * params[self._ard_slice][component.ard_indices]
            scales.append(np.array(scale / component.variance, float))
        return KernelHyperparameters(
            weights=params[: len(self.components)],
            scales=scales,
            noise_variance=params[self._noise_index] + self._min_noise_variance,
        )

    def _compute_negative_log_prior(self, log_params: np.ndarray) -> tuple[float, np.ndarray]:
        """Returns the negative log prior, up to a constant, and its gradient."""
        scores = (log_params - self.prior_mean) / self._prior_scale
        penalties, gradient = scores**2, scores / self._prior_scale
        ard_squares = scores[self._ard_slice] ** 2
        penalties[self._ard_slice] = (STUDENT_T_DOF + 1) * np.log1p(ard_squares / STUDENT_T_DOF)
        gradient[self._ard_slice] *= (STUDENT_T_DOF + 1) / (STUDENT_T_DOF + ard_squares)
        return penalties.sum() / 2, gradient

    def compute_loss_and_gradient(
        self, log_params: np.ndarray, targets: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """Computes the negative log posterior, up to a constant, and its gradient.

        Each column `y` adds `(y^T K^-1 y + log det K) / 2`, whose gradient in `K` is
        `(K^-1 - K^-1 y y^T K^-1) / 2` (Rasmussen and Williams, 2006, eq. 5.8 and 5.9). The gradient
        is analytic, so that a refit runs in float64 and compiles nothing for a new label count.

        Args:
          log_params: `[params]`.
          targets: `[rows, columns]`, NaN where missing.

        Returns:
          The loss and its `[params]` gradient; 1e12 and zeros if `K` is not positive definite.
        """
        weights, scales, noise_variance, _ = self.decode_hyperparameters(log_params)
        constant_weights, grams, derivatives = weights[self._constant_indices], {}, {}
        covariance = 1 + noise_variance * np.eye(len(targets))
        covariance += (constant_weights @ self._constant_grams).reshape(covariance.shape)
        for index in self._variable_indices:
            kernel = self.components[index].kernel
            grams[index], derivatives[index] = kernel.compute_gram_and_derivative(
                self.features[index], scales[index]
            )
            covariance += weights[index] * grams[index]
        factor, status = linalg.lapack.dpotrf(covariance, lower=True)
        if status:
            return 1e12, np.zeros(len(log_params))
        precision = linalg.lapack.dpotri(factor, lower=True)[0]
        precision += np.tril(precision, -1).T
        targets, correction, log_determinant = _marginalize_missing(precision, targets)
        log_determinant += 2 * targets.shape[1] * np.log(np.diag(factor)).sum()
        dual_weights = precision @ targets
        gram_gradient = (
            targets.shape[1] * precision - dual_weights @ dual_weights.T - correction
        ) / 2

        penalty, gradient = self._compute_negative_log_prior(log_params)
        gradient[self._noise_index] += (
            noise_variance - self._min_noise_variance
        ) * gram_gradient.trace()
        constant_gradients = self._constant_grams @ gram_gradient.ravel()
        gradient[self._constant_indices] += constant_weights * constant_gradients
        for index, derivative in derivatives.items():
            gradient[index] += weights[index] * np.vdot(gram_gradient, grams[index])
            kernel, _, _, ard_indices = self.components[index]
            scale_gradient = kernel.compute_scale_gradient(
                self.features[index], gram_gradient * derivative
            )
            log_scale_gradient = weights[index] * scales[index] * scale_gradient
            if kernel.has_lengthscale:
                gradient[self._lengthscale_index] += log_scale_gradient.sum()
            if ard_indices is not None:
                np.add.at(gradient[self._ard_slice], ard_indices, log_scale_gradient)
        return (np.vdot(dual_weights, targets) + log_determinant) / 2 + penalty, gradient

    def _make_extra_starts(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns initial points near two optima that L-BFGS misses from the prior mean.

        In the first, few columns are relevant. In the second, the target is a linear function of
        low-variance directions. The first component with ARD must be the linear kernel.
        """
        linear_index = next(i for i, c in enumerate(self.components) if c.ard_indices is not None)
        features = self.features[linear_index]
        predictors = np.stack([features, np.abs(features - np.median(features, axis=0))])
        predictors -= predictors.mean(1, keepdims=True)
        predictors /= predictors.std(1, keepdims=True) + 1e-12
        r_squared = ((predictors.swapaxes(1, 2) @ targets / len(targets)) ** 2).mean(-1).sum(0)

        sparse = self.prior_mean.copy()
        sparse[self._ard_slice] = np.log(30 * self._ard_count) * (r_squared > 0.7 * r_squared.max())
        dot_products = [i for i, c in enumerate(self.components) if not c.kernel.has_lengthscale]
        sparse[[*dot_products, self._lengthscale_index]] -= np.log(30)
        linear = self.prior_mean.copy()
        linear[: self._noise_index + 1] -= 2
        linear[linear_index] = 6
        return sparse, linear

    def optimize_hyperparameters(self, targets: np.ndarray) -> KernelHyperparameters:
        """Finds the maximum a posteriori hyperparameters by L-BFGS-B.

        Args:
          targets: `[rows, columns]` of unit variance, NaN where missing. The columns share the
            hyperparameters.
        """

        def run_lbfgs(start: np.ndarray, max_iterations: int) -> optimize.OptimizeResult:
            with limit_blas_threads():
                return optimize.minimize(
                    self.compute_loss_and_gradient,
                    start,
                    args=(targets,),
                    method="L-BFGS-B",
                    jac=True,
                    bounds=[(-18, 14)] * len(start),
                    options={"maxiter": max_iterations, "ftol": 1e-5},
                )

        start = self.prior_mean
        if self._ard_count >= MIN_MULTISTART_ARD_COUNT:
            starts = (start, *self._make_extra_starts(np.nan_to_num(targets)))
            start = min((run_lbfgs(point, 12) for point in starts), key=lambda run: run.fun).x
        result = run_lbfgs(start, 60)
        return self.decode_hyperparameters(result.x)._replace(negative_log_posterior=result.fun)

    def compute_log_bayes_factor(self, targets: np.ndarray) -> float:
        """Returns the log posterior at its maximum minus the log likelihood of unit noise."""
        return targets.size / 2 - self.optimize_hyperparameters(targets).negative_log_posterior


def compute_linear_log_bayes_factor(blocks: Sequence[np.ndarray], targets: np.ndarray) -> float:
    """Computes the log Bayes factor of one linear kernel per feature block against pure noise.

    Args:
      blocks: Standardized features, each `[rows, features]`.
      targets: Standardized targets, `[rows, columns]`.
    """
    components = [make_linear_component(slice(0, block.shape[1])) for block in blocks]
    return MarginalLikelihood(components, blocks).compute_log_bayes_factor(targets)

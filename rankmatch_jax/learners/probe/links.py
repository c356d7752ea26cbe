"""Fits the maps from latent outputs to predictions, on out-of-fold latent outputs."""

from collections.abc import Sequence

import numpy as np
from scipy import optimize, special

from rankmatch_jax.models.kernels import PiecewiseLinearKernel
from rankmatch_jax.models.probe import BinnedRegressionHead, MedianCalibration

SQRT_WEIGHT_PRIOR = (4.0, 2.0)  # Mean and std of the logit weight of a fit to `sqrt(targets)`.
BIAS_PRIOR_PRECISION = 4.0
LOG_SLOPE_PRIOR, SIGMOID_BIAS_PRIOR_STD = (0.4, 0.6), 3.0
BIN_COUNT, BIN_WIDTH, MAX_BIN_LOGIT = 12, 1.0, 12.0
BIN_WEIGHT_PRIOR_STD = 0.5
KNOT_COUNT, MAX_CALIBRATED_TARGETS = 48, 100


def fit_logit_mixture(
    distributions: np.ndarray,
    logit_sets: Sequence[np.ndarray],
    priors: Sequence[tuple[float, float]] = (SQRT_WEIGHT_PRIOR,),
) -> tuple[np.ndarray, np.ndarray]:
    """Fits `softmax(sum_i weights_i * logit_sets_i + bias)` by the KL divergence, with priors.

    Args:
      distributions: The targets, `[rows, classes]`.
      logit_sets: Out-of-fold logits, each `[rows, classes]`.
      priors: The mean and standard deviation of each weight's Gaussian prior. The default is for
        one centered regression on `sqrt(distributions)`.

    Returns:
      The weights, `[sets]`, and the bias, `[classes]`.
    """
    logits, class_count = np.stack(logit_sets), distributions.shape[1]
    weight_mean, weight_std = np.array(priors).T
    bias_mean = np.log(distributions.mean(0) + 0.1 / class_count)

    def compute_loss_and_gradient(params: np.ndarray) -> tuple[float, np.ndarray]:
        weights, bias = np.split(params, [len(logits)])
        log_probs = special.log_softmax(np.tensordot(weights, logits, 1) + bias_mean + bias, -1)
        errors, scores = np.exp(log_probs) - distributions, (weights - weight_mean) / weight_std
        weight_gradient = np.tensordot(logits, errors, 2) + scores / weight_std
        bias_gradient = errors.sum(0) + BIAS_PRIOR_PRECISION * bias
        penalty = (scores @ scores + BIAS_PRIOR_PRECISION * bias @ bias) / 2
        return penalty - np.vdot(distributions, log_probs), np.r_[weight_gradient, bias_gradient]

    start = np.pad(weight_mean, (0, class_count))
    params = optimize.minimize(compute_loss_and_gradient, start, method="L-BFGS-B", jac=True).x
    return params[: len(logits)], bias_mean + params[len(logits) :]


def compute_class_gains(one_hot: np.ndarray) -> np.ndarray:
    """Returns a `[classes]` multiplier of the logits of a regression on `[rows, classes]` targets.

    The regression shrinks a rare class's outputs most, so the gain is `variance ** -0.25`, relative
    to the mean variance over rows.
    """
    rates = (one_hot.sum(0) + 1) / sum(one_hot.shape)
    variances = np.maximum(rates * (1 - rates), 1e-12)
    return (rates @ variances / variances) ** 0.25


def _fit_sigmoid_link(labels: np.ndarray, latents: np.ndarray) -> tuple[float, float]:
    """Returns the slope and the bias for the `[rows]` observed labels of one column."""
    rate = (labels.sum() + 0.5) / (len(labels) + 1)
    # Linear discriminant analysis gives the slope `1 / (label_std * (1 - R^2))`.
    log_slope_mean = LOG_SLOPE_PRIOR[0] - np.log(rate * (1 - rate)) / 2
    prior_mean = np.array([log_slope_mean, special.logit(rate)])
    prior_std = np.array([LOG_SLOPE_PRIOR[1], SIGMOID_BIAS_PRIOR_STD])

    def compute_loss_and_gradient(params: np.ndarray) -> tuple[float, np.ndarray]:
        scaled, scores = np.exp(params[0]) * latents, (params - prior_mean) / prior_std
        logits = scaled + params[1]
        errors = special.expit(logits) - labels
        loss = (np.logaddexp(0, logits) - labels * logits).sum() + scores @ scores / 2
        return loss, np.array([errors @ scaled, errors.sum()]) + scores / prior_std

    result = optimize.minimize(compute_loss_and_gradient, prior_mean, method="L-BFGS-B", jac=True)
    return np.exp(result.x[0]), result.x[1]


def fit_sigmoid_links(labels: np.ndarray, latents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fits `sigmoid(slope * latents + bias)` to each column by the cross-entropy, with priors.

    Slopes are positive. Held-out errors alone would reverse the ranking for a very rare label.

    Args:
      labels: `[rows, columns]` in [0, 1], NaN where unknown.
      latents: Out-of-fold regressions on the standardized labels, `[rows, columns]`.

    Returns:
      The slopes and the biases, each `[columns]`.
    """
    columns = zip(labels.T, latents.T, ~np.isnan(labels.T), strict=True)
    slopes, biases = np.transpose([_fit_sigmoid_link(y[mask], f[mask]) for y, f, mask in columns])
    return slopes, biases


def compute_bin_logits(targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Encodes a standardized `[rows]` target with Gaussian basis functions.

    With one latent output per bin, different features can resolve different target ranges.

    Returns:
      The bin centers, `[bins]`, and the logits, `[rows, bins]`.
    """
    centers = np.linspace(targets.min(), targets.max(), BIN_COUNT)
    return centers, MAX_BIN_LOGIT * np.exp(-(((targets[:, None] - centers) / BIN_WIDTH) ** 2) / 2)


def fit_bin_weight(bin_centers: np.ndarray, latents: np.ndarray, targets: np.ndarray) -> float:
    """Fits the weight of one target's binned estimate by least squares, shrunk toward 0.

    Args:
      bin_centers: `[bins]`.
      latents: Out-of-fold direct estimates and bin logits, `[rows, 1 + bins]`.
      targets: Standardized targets, `[rows]`.

    Returns:
      The weight, between 0 and 1.
    """
    head = BinnedRegressionHead(bin_centers=bin_centers[None], blend_weights=np.ones(1))
    residuals, changes = targets - latents[:, 0], head(latents)[:, 0] - latents[:, 0]
    penalty = (residuals**2).mean() / BIN_WEIGHT_PRIOR_STD**2 + 1e-300
    return float(np.clip(changes @ residuals / (changes @ changes + penalty), 0, 1))


def _compute_conditional_median(
    estimates: np.ndarray, targets: np.ndarray, queries: np.ndarray, leave_one_out: bool = False
) -> np.ndarray:
    """Returns the median target given each query, if estimates are linear in targets plus noise."""
    slope = np.cov(targets, estimates)[0, 1] / targets.var(ddof=1)
    expected = estimates.mean() + slope * (targets - targets.mean())
    noise_std = (estimates - expected).std() + 1e-6 * targets.std()
    order = np.argsort(targets)
    medians = []
    for smoothing_offset in np.linspace(-0.35, 0.35, 5) * min(estimates.std(), 9 * noise_std):
        log_weights = -(((queries[:, None] + smoothing_offset - expected) / noise_std) ** 2) / 2
        if leave_one_out:
            np.fill_diagonal(log_weights, -np.inf)
        ranks = (special.softmax(log_weights, axis=1)[:, order].cumsum(1) < 0.5).sum(1)
        medians.append(targets[order][ranks.clip(max=len(targets) - 1)])
    return np.mean(medians, axis=0)


def _fit_median_curve(
    estimates: np.ndarray, targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Returns knots, the conditional median at each, and its weight by leave-one-out MAE."""
    values = np.r_[estimates, targets]
    knots = np.linspace(values.min(), values.max(), KNOT_COUNT + 1)
    medians = _compute_conditional_median(estimates, targets, knots)
    in_sample = _compute_conditional_median(estimates, targets, estimates)
    held_out = _compute_conditional_median(estimates, targets, estimates, leave_one_out=True)
    changes = np.interp(estimates, knots, medians) - (in_sample - held_out) - estimates
    weights = np.linspace(0, 1, 11)
    errors = np.abs(estimates + weights[:, None] * changes - targets).mean(1)
    posterior = special.softmax(-len(targets) * np.log(errors + 1e-300) - 3 * weights)
    return knots, medians, weights @ posterior


def fit_median_calibration(estimates: np.ndarray, targets: np.ndarray) -> MedianCalibration:
    """Fits a map from conditional means to conditional medians, which minimize absolute error.

    The two differ for skewed, bounded or zero-inflated targets.

    Args:
      estimates: Out-of-fold means, `[rows, targets]`.
      targets: `[rows, targets]`, NaN where missing.
    """
    target_count = targets.shape[1]
    slope, intercept = np.ones(target_count), np.zeros(target_count)
    weights = np.zeros((target_count, KNOT_COUNT, target_count))
    starts, widths = np.zeros((target_count, KNOT_COUNT)), np.ones((target_count, KNOT_COUNT))
    for column in range(target_count):
        indices = np.flatnonzero(~np.isnan(targets[:, column]))
        indices = indices[:: len(indices) // 2000 + 1]
        means, observed = estimates[indices, column], targets[indices, column]
        if len(observed) < 10 or not np.ptp(observed) or not np.ptp(means):
            continue
        origin = observed.mean()
        knots, medians, weight = _fit_median_curve(means - origin, observed - origin)
        slope[column], intercept[column] = 1 - weight, weight * (medians[0] + origin)
        weights[column, :, column] = weight * np.diff(medians)
        starts[column], widths[column] = knots[:-1] + origin, np.diff(knots)
    correction = PiecewiseLinearKernel(
        column_indices=np.arange(target_count).repeat(KNOT_COUNT),
        starts=starts.reshape(-1),
        widths=widths.reshape(-1),
        weights=weights.reshape(-1, target_count),
    )
    return MedianCalibration(slope=slope, intercept=intercept, correction=correction)

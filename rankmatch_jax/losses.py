"""Loss functions on arrays. Leading axes broadcast, and per-sample losses are not averaged."""

import jax
import jax.numpy as jnp
from jax import Array

# Vote fractions often differ by exactly the threshold, up to rounding to float32 or to the six
# decimals of a label file. A pair counts only if its gap exceeds the threshold by this tolerance.
GAP_TOLERANCE = 1e-5


def kl_divergence(targets: Array, logits: Array) -> Array:
    """Computes `KL(targets || softmax(logits))` over the last axis.

    Zeros in `targets` contribute 0, and the gradients of both arguments are finite there.
    """
    log_targets = jnp.log(jnp.where(targets > 0, targets, 1))
    return jnp.sum(targets * (log_targets - jax.nn.log_softmax(logits)), axis=-1)


def binary_cross_entropy(targets: Array, logits: Array) -> Array:
    """Computes the mean over the last axis of `softplus(logits) - targets logits`.

    `targets` are probabilities. A NaN is an unknown label, which contributes 0 and no gradient.
    """
    cell_losses = jax.nn.softplus(logits) - jnp.nan_to_num(targets) * logits
    return jnp.where(jnp.isnan(targets), 0, cell_losses).mean(-1)


def entropy(distributions: Array) -> Array:
    """Computes `-sum p ln p` over the last axis."""
    return jax.scipy.special.entr(distributions).sum(-1)


def _compute_pairwise_gaps(x: Array) -> Array:
    return x[..., :, None] - x[..., None, :]


def prr_labeled(targets: Array, predictions: Array, threshold: float | Array) -> Array:
    """Computes RankMatch's pairwise relevance ranking (PRR) loss for labeled samples.

    `sum max(0, (d_j - d_k) - (h_j - h_k))` over the class pairs with `d_j - d_k > threshold`.

    Reference: Kou et al., "RankMatch", 2023, arXiv 2312.06343.

    Args:
      targets: Label distributions `d`, `[..., classes]`.
      predictions: Predicted distributions `h`, `[..., classes]`.
      threshold: Pairs whose gap in `targets` is at most this value are ignored.

    Returns:
      The loss of each sample, `[...]`.
    """
    gaps = _compute_pairwise_gaps(targets)
    hinge = jax.nn.relu(gaps - _compute_pairwise_gaps(predictions))
    return jnp.sum(hinge * (gaps > threshold + GAP_TOLERANCE), axis=(-2, -1))


def prr_unlabeled(pseudo_labels: Array, predictions: Array, threshold: float | Array) -> Array:
    """Computes the PRR loss without a margin, which uses only a pseudo-label's class order.

    `sum max(0, -(h_j - h_k))` over the class pairs with `p_j - p_k > threshold`.

    Args:
      pseudo_labels: Pseudo-label distributions `p`, `[..., classes]`.
      predictions: Predicted distributions `h`, `[..., classes]`.
      threshold: Pairs whose gap in `pseudo_labels` is at most this value are ignored.

    Returns:
      The loss of each sample, `[...]`.
    """
    hinge = jax.nn.relu(-_compute_pairwise_gaps(predictions))
    pair_mask = _compute_pairwise_gaps(pseudo_labels) > threshold + GAP_TOLERANCE
    return jnp.sum(hinge * pair_mask, axis=(-2, -1))


def squared_error(targets: Array, predictions: Array) -> Array:
    """Computes the mean squared error over the last axis."""
    return jnp.mean(jnp.square(predictions - targets), axis=-1)


def gaussian_nll(targets: Array, means: Array, log_variances: Array) -> Array:
    """Computes the Gaussian negative log-likelihood `(exp(-s) (mu - y)^2 + s) / 2`.

    Args:
      targets: Regression targets `y`, `[..., targets]`.
      means: Predicted means `mu`, `[..., targets]`.
      log_variances: Predicted log variances `s`, `[..., targets]`.

    Returns:
      The mean over the targets, `[...]`, without the constant `ln(2 pi) / 2`.
    """
    return jnp.mean(jnp.exp(-log_variances) * (means - targets) ** 2 + log_variances, axis=-1) / 2


def normalize(x: Array) -> Array:
    """L2-normalizes the last axis. A zero vector stays zero and has a finite gradient."""
    return x * jax.lax.rsqrt(jnp.maximum(jnp.sum(x * x, axis=-1, keepdims=True), 1e-24))


def ordinal_entropy(features: Array, targets: Array) -> Array:
    """Computes the ordinal entropy loss, which separates features by their targets' distance.

    The diversity term is `-mean_{i<j} w_ij |c_i - c_j|`, with `w = (d - min d) / max d` and
    `d_ij = |y_i - y_j|`. The center `c_i` is the normalized mean of the unit features with target
    `y_i`. The tightness term is the mean squared distance of the unit features to their centers.

    Reference: Zhang et al., "Improving deep regression with ordinal entropy", ICLR 2023.

    Args:
      features: `[batch, feature_dim]`.
      targets: Regression targets `y`, `[batch, targets]`.

    Returns:
      The sum of both terms, a scalar that can be negative.
    """
    features = normalize(features)
    target_distances = jnp.abs(targets[:, None] - targets[None]).sum(-1)
    same_target = target_distances == 0
    centers = normalize(jnp.dot(same_target.astype(features.dtype), features, precision="highest"))
    tightness = jnp.sum((features - centers) ** 2, axis=-1).mean()

    is_first_occurrence = ~jnp.tril(same_target, -1).any(-1)
    pair_mask = jnp.triu(is_first_occurrence[:, None] & is_first_occurrence[None], 1)
    max_distance = target_distances.max()
    min_distance = jnp.where(pair_mask, target_distances, max_distance).min()
    weights = pair_mask * (target_distances - min_distance)
    weights /= jnp.where(max_distance > 0, max_distance, 1)
    distances = jnp.sqrt(jnp.maximum(jnp.sum((centers[:, None] - centers[None]) ** 2, -1), 1e-12))
    return tightness - jnp.sum(weights * distances) / jnp.maximum(pair_mask.sum(), 1)

"""Spectral seriation and differentiable ranking, the components of CLSS.

Reference: Dai et al., "Semi-supervised contrastive learning for deep regression with ordinal
rankings from spectral seriation", NeurIPS 2023.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array


def fiedler(similarity: Array) -> tuple[Array, Array]:
    """Computes the Fiedler vector of a similarity matrix, with a stop-gradient.

    The vector minimizes `sum S_ij (v_i - v_j)^2` among unit vectors orthogonal to the constant one.

    Args:
      similarity: A symmetric matrix `S`, `[n, n]`. Entries may be negative.

    Returns:
      The vector, `[n]`, with an arbitrary sign, and the eigenvalue gap `lambda_3 - lambda_2` of the
      graph Laplacian, which is 0 if `n < 3`.
    """
    similarity = jax.lax.stop_gradient(similarity)
    similarity = similarity.astype(jnp.promote_types(similarity.dtype, jnp.float32))
    n = len(similarity)
    laplacian = jnp.diag(similarity.sum(-1)) - similarity
    # The offset gives the constant eigenvector the largest eigenvalue and changes no other.
    bound = jnp.abs(laplacian).sum(-1).max()
    eigenvalues, eigenvectors = jnp.linalg.eigh(laplacian + 2 * jnp.where(bound > 0, bound, 1) / n)
    gap = eigenvalues[1] - eigenvalues[0] if n > 2 else jnp.zeros((), eigenvalues.dtype)
    return eigenvectors[:, 0], gap


def positions(scores: Array) -> Array:
    """Returns the 0-based ascending rank of each score. Ties are broken by index."""
    return jnp.argsort(jnp.argsort(scores))


def seriation(similarity: Array) -> Array:
    """Returns each item's rank, 0 to n - 1, in the order that places similar items together.

    The direction of the order is arbitrary.
    """
    return positions(fiedler(similarity)[0])


def _compute_descending_ranks(scores: Array) -> Array:
    n = scores.shape[-1]
    if n > 128:
        return jax.scipy.stats.rankdata(-scores, axis=-1).astype(scores.dtype) / n
    # For small `n`, comparing all pairs is much faster than sorting.
    columns, rows = scores[..., None, :], scores[..., None]
    doubled_ranks = (columns > rows).sum(-1) + (columns >= rows).sum(-1) + 1
    return doubled_ranks.astype(scores.dtype) / (2 * n)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _blackbox_rank(scores: Array, strength: float) -> Array:
    return _compute_descending_ranks(scores)


def _rank_forward(scores: Array, strength: float) -> tuple[Array, tuple[Array, Array]]:
    ranks = _compute_descending_ranks(scores)
    return ranks, (scores, ranks)


def _rank_backward(strength: float, residuals: tuple[Array, Array], g: Array) -> tuple[Array]:
    scores, ranks = residuals
    return ((_compute_descending_ranks(scores + strength * g) - ranks) / strength,)


_blackbox_rank.defvjp(_rank_forward, _rank_backward)


def rank(scores: Array, strength: float = 2.0) -> Array:
    """Computes differentiable descending ranks along the last axis, scaled to `[1/n, 1]`.

    For a cotangent `g`, the gradient is `(rank(scores + strength g) - rank(scores)) / strength`.
    It is not linear in `g`: a loss weight controls how often it is non-zero, not its magnitude.

    Reference: Vlastelica et al., "Differentiation of blackbox combinatorial solvers", ICLR 2020.

    Args:
      scores: `[..., n]`. Tied scores get their mean rank.
      strength: The interpolation strength, `lambda` in the paper.

    Returns:
      The ranks, `[..., n]`.
    """
    scores = jnp.asarray(scores)
    return _blackbox_rank(scores.astype(jnp.promote_types(scores.dtype, jnp.float32)), strength)


def rank_loss(similarity: Array, places: Array) -> Array:
    """Computes the ranking loss `sum_i mean_j (rank(S_i)_j - rank(-|R - R_i|)_j)^2`.

    Args:
      similarity: Pairwise similarities `S`, `[n, n]`.
      places: The target rank `R` of each item, `[n]`, as `seriation` returns it.

    Returns:
      A scalar that is 0 if each row of `S` orders the other items by their distance in `R`.
    """
    target = rank(-jnp.abs(places[:, None] - places[None]))
    return jnp.sum(jnp.mean((rank(similarity) - jax.lax.stop_gradient(target)) ** 2, axis=-1))


def rank_correlation(a: Array, b: Array) -> Array:
    """Computes Spearman's correlation of two vectors, which is 0 if either is constant."""
    a, b = (ranks - ranks.mean() for ranks in (rank(a), rank(b)))
    return jnp.sum(a * b) / jnp.sqrt(jnp.maximum(jnp.sum(a * a) * jnp.sum(b * b), 1e-12))

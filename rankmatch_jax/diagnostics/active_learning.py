"""Active learning by greedy reduction of the Gaussian process's posterior variance."""

import numpy as np

from rankmatch_jax.data.samples import Samples
from rankmatch_jax.learners.probe import GaussianProcessProbe

FIRST_ROUND_SIZE = 10
MAX_CONDITIONING_ROWS = 2000
MIN_NOISE_VARIANCE = 0.05


def select_samples(
    probe: GaussianProcessProbe, samples: Samples, candidates: np.ndarray, count: int
) -> np.ndarray:
    """Selects the rows to label next.

    Each step takes the row `i` that most reduces the total posterior variance of the reference
    set, `sum_j cov[i, j]**2 / (cov[i, i] + noise)`, and conditions on it (Cohn et al., 1996).

    Args:
      probe: The probe, whose kernel gives the prior covariance.
      samples: The training rows. The posterior starts from their labeled rows.
      candidates: The indices of the rows that may be selected.
      count: The maximum number of rows to select.

    Returns:
      Indices into `samples`, in the order of selection.
    """
    labeled = samples.subsample_indices(samples.labeled, MAX_CONDITIONING_ROWS)
    reference = probe.select_reference_set(samples)
    candidates = samples.subsample_indices(candidates, max(len(reference), 3 * count))
    indices = np.unique(np.concatenate([labeled, candidates, reference]))
    covariance, noise = probe.compute_covariance(samples, indices)
    noise = max(noise, MIN_NOISE_VARIANCE)
    if len(labeled):
        observed = np.searchsorted(indices, labeled)
        gram = covariance[np.ix_(observed, observed)] + noise * np.eye(len(observed))
        covariance -= covariance[:, observed] @ np.linalg.solve(gram, covariance[observed])
    covariance = covariance.astype(np.float32)
    reference_weights = np.isin(indices, reference).astype(np.float32)
    is_available, selected = np.isin(indices, candidates), []
    for _ in range(min(count, len(candidates))):
        variances = np.diag(covariance) + noise
        gains = np.einsum("ij,ij,j->i", covariance, covariance, reference_weights) / variances
        best = int(np.where(is_available, gains, -1).argmax())
        covariance -= np.outer(covariance[best], covariance[best] / variances[best])
        is_available[best] = False
        selected.append(best)
    return indices[selected]


def simulate_active_learning(
    probe: GaussianProcessProbe,
    samples: Samples,
    oracle_targets: np.ndarray,
    candidates: np.ndarray,
    count: int,
) -> np.ndarray:
    """Runs rounds of `select_samples`, each of which doubles the number of labels.

    Args:
      probe: The probe that selects the rows.
      samples: The training rows, whose targets are ignored.
      oracle_targets: `[rows, targets]`. A row is read only after it has been selected.
      candidates: The indices of the rows that may be selected.
      count: The total number of rows to select.

    Returns:
      `[count]` indices into `samples`, in the order of selection.
    """
    selected = np.empty(0, int)
    while len(selected) < count:
        targets = np.full(oracle_targets.shape, np.nan)
        targets[selected] = oracle_targets[selected]
        round_size = min(max(len(selected), FIRST_ROUND_SIZE), count - len(selected))
        remaining = np.setdiff1d(candidates, selected)
        batch = select_samples(probe, samples.replace_targets(targets), remaining, round_size)
        selected = np.concatenate([selected, batch])
    return selected

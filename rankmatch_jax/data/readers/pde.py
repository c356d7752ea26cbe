"""The stochastic PDE `-(e^b u')' = 10` on [0, 1], with `u(0) = u(1) = 0`.

`b` is a Gaussian process whose lengthscale varies by function. In the variant "mean" the input is
the process's leading modes and the target the mean of `u(x)` over paths. In the variant "path" the
input is one path, of ten times the amplitude, and the target that path's `u(x)`.
"""

import numpy as np

from rankmatch_jax.data.config import DataConfig
from rankmatch_jax.data.dataset import Dataset
from rankmatch_jax.data.decoding.input_spec import VectorSpec
from rankmatch_jax.data.readers.publisher_files import require_file
from rankmatch_jax.tasks import REGRESSION
from rankmatch_jax.utils.errors import UserError

GRID = np.linspace(0, 1, 100)
SENSORS = np.linspace(0, 1, 30)
MODE_COUNT, FUNCTION_COUNT, ROWS_PER_FUNCTION, ROWS_PER_RUN = 8, 1000, 10, 1000
ANTITHETIC_PAIR_COUNT = 256


def solve_pde(b: np.ndarray) -> np.ndarray:
    """Returns `u` on `GRID`, `[..., 100]`, for paths `b`, `[..., 100]`, by the trapezoid rule."""

    def compute_integral(f: np.ndarray) -> np.ndarray:
        return (f.cumsum(-1) - (f + f[..., :1]) / 2) * GRID[1]

    resistance = np.exp(-b)
    resistance_integral, load_integral = (
        compute_integral(resistance),
        compute_integral(10 * GRID * resistance),
    )
    scaled_integral = resistance_integral * load_integral[..., -1:] / resistance_integral[..., -1:]
    return scaled_integral - load_integral


def compute_modes(length_scale: float, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns `count` leading RBF kernel modes `sqrt(mu_k) phi_k`, on `GRID` and `SENSORS`."""
    values, vectors = np.linalg.eigh(np.exp(-((GRID[:, None] - GRID) ** 2) / (2 * length_scale**2)))
    on_grid = (vectors * np.sqrt(values.clip(0)))[:, ::-1][:, :count].T
    return on_grid, np.array([np.interp(SENSORS, GRID, mode) for mode in on_grid])


def generate_rows(variant: str, function_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Generates `ROWS_PER_FUNCTION` rows for each random function.

    Args:
      variant: "mean" or "path".
      function_count: The number of random lengthscales.
      seed: The random seed.

    Returns:
      The inputs, `[n, features]`, whose last column is `x`, and the targets, `[n, 1]`.
    """
    rng, inputs, targets = np.random.default_rng(seed), [], []
    for length_scale in rng.uniform(0.2, 2, function_count):
        on_grid, at_sensors = compute_modes(length_scale, 2 * MODE_COUNT)
        if variant == "path":
            coefficients = rng.normal(size=len(on_grid))
            features, u = coefficients @ at_sensors, solve_pde(coefficients @ on_grid)
        else:  # Antithetic sampling reduces the variance of the mean.
            b = 0.1 * rng.normal(size=(ANTITHETIC_PAIR_COUNT, len(on_grid))) @ on_grid
            features = at_sensors[:MODE_COUNT].reshape(-1)
            u = solve_pde(np.stack([b, -b])).mean((0, 1))
        grid_indices = rng.choice(len(GRID), ROWS_PER_FUNCTION, replace=False)
        inputs.append(np.column_stack([[features] * ROWS_PER_FUNCTION, GRID[grid_indices]]))
        targets.append(u[grid_indices])
    return np.concatenate(inputs), np.concatenate(targets)[:, None]


def _load_split(config: DataConfig, split: str) -> tuple[np.ndarray, np.ndarray]:
    with np.load(require_file(config, f"{split}_sde.npz")) as file:
        return np.hstack([file[f"X_{split}0"], file[f"X_{split}1"]]), file[f"y_{split}"]


def read_pde(config: DataConfig) -> Dataset:
    """Reads `data.dir`, or generates the data. Seed `t` trains on block `t % 10` of 1,000."""
    if config.dir is None:
        train, test = (generate_rows(config.variant, FUNCTION_COUNT, seed) for seed in (0, 1))
    elif config.variant == "mean":
        train, test = _load_split(config, "train"), _load_split(config, "test")
    else:
        raise UserError("data.variant='path' is generated, but data.dir is set; expected it unset.")
    x, y = (np.concatenate(parts) for parts in zip(train, test, strict=True))
    splits = ["train"] * len(train[0]) + ["test"] * len(test[0])
    indices = np.arange(len(x))
    return Dataset(
        ids=[f"{splits[index]}_{index}" for index in indices],
        inputs=x,
        targets=y.reshape(-1, 1),
        target_names=["u"],
        task=REGRESSION,
        input_spec=VectorSpec(),
        splits=splits,
        groups=[str(index // ROWS_PER_FUNCTION) for index in indices],
        repeat_indices=np.where(indices < len(train[0]), indices // ROWS_PER_RUN, -1),
    )

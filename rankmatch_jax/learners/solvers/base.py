"""The interface of a solver, and the optimizers that solvers share."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
import optax
from jax import Array
from scipy import optimize

from rankmatch_jax.utils.blas_threads import limit_scipy_blas_threads

SolverParams = dict[str, Any]  # Run directories store these keys, so they never change.
ValueAndGradFn = Callable[[np.ndarray], tuple[float, np.ndarray]]


class SolverInputs(NamedTuple):
    """The training data of a solver.

    Attributes:
      features: Of the labeled rows, `[labeled, feature_dim]`.
      distributions: Their targets, `[labeled, classes]`.
      unlabeled_features: `[unlabeled, feature_dim]`.
      seed: For random initialization.
    """

    features: np.ndarray
    distributions: np.ndarray
    unlabeled_features: np.ndarray
    seed: int


class Solver:
    """A label distribution learning method on feature vectors, as a frozen dataclass of settings.

    Attributes:
      tasks: The names of the supported tasks.
      tuned_parameter: The field that controls regularization, which cross-validation can choose.
      search_grid: The values that it tries, the most regularized first.
    """

    tasks: ClassVar[tuple[str, ...]] = ("distribution",)
    tuned_parameter: ClassVar[str]
    search_grid: ClassVar[tuple[float, ...]]

    def solve(self, inputs: SolverInputs) -> SolverParams:
        """Fits the method, and returns the named arrays that `predict` needs."""
        raise NotImplementedError

    def predict(self, params: SolverParams, features: Any) -> Any:
        """Maps `[rows, feature_dim]` features to `[rows, classes]` distributions."""
        raise NotImplementedError

    def get_tuning_solver(self) -> "Solver":
        """Returns the solver, possibly a faster one, on which `tuned_parameter` is chosen."""
        return self


def minimize_lbfgs(
    objective: ValueAndGradFn, shape: tuple[int, ...], max_iterations: int
) -> np.ndarray:
    """Minimizes a function by L-BFGS in float64, starting from zeros.

    Args:
      objective: Maps weights to the loss and its gradient.
      shape: The shape of the weights.
      max_iterations: The iteration limit.

    Returns:
      The final weights.
    """

    def evaluate_flat(weights: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = objective(weights.reshape(shape))
        return loss, gradient.reshape(-1)

    start, options = np.zeros(np.prod(shape)), {"maxiter": max_iterations}
    with limit_scipy_blas_threads():
        result = optimize.minimize(
            evaluate_flat, start, method="L-BFGS-B", jac=True, options=options
        )
    return result.x.reshape(shape)


def minimize_standardized_lbfgs(
    objective: ValueAndGradFn,
    features: np.ndarray,
    class_count: int,
    penalty: float,
    max_iterations: int,
) -> np.ndarray:
    """Fits a softmax model by L-BFGS, preconditioned by the features' means and variances.

    Args:
      objective: Maps `[classes, feature_dim]` weights to a loss summed over rows, and its gradient.
      features: `[rows, feature_dim]`.
      class_count: The number of classes.
      penalty: The coefficient of `|weights|^2 / 2` in the loss.
      max_iterations: The iteration limit.

    Returns:
      The weights, `[classes, feature_dim]`.
    """
    row_count, feature_dim = features.shape
    mean = features.mean(0)
    variance = np.maximum(np.einsum("ij,ij->j", features, features) / row_count - mean**2, 0)
    std = np.sqrt(variance + penalty * class_count / row_count + 1e-12)
    offset = mean / std
    norm = np.sqrt(1 + offset @ offset)

    def apply_preconditioner(matrix: np.ndarray) -> np.ndarray:
        """Multiplies by the inverse square root of `I + offset offset^T`."""
        return matrix - np.outer(matrix @ offset, offset) / (norm * (norm + 1))

    def evaluate_standardized(coordinates: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = objective(apply_preconditioner(coordinates) / std)
        return loss, apply_preconditioner(gradient / std)

    coordinates = minimize_lbfgs(evaluate_standardized, (class_count, feature_dim), max_iterations)
    return apply_preconditioner(coordinates) / std


def minimize_adam(
    loss_fn: Callable[[Any, Array], Array], params: Any, learning_rate: float, step_count: int
) -> Any:
    """Minimizes a function by full-batch Adam.

    Args:
      loss_fn: Maps the parameters and the fraction of completed steps to a scalar.
      params: The initial parameter tree.
      learning_rate: Adam's learning rate.
      step_count: The number of steps, which may be traced.

    Returns:
      The final parameters.
    """
    optimizer = optax.adam(learning_rate)

    def apply_step(step: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss_fn)(params, step / step_count), state)
        return optax.apply_updates(params, updates), state

    return jax.lax.fori_loop(0, step_count, apply_step, (params, optimizer.init(params)))[0]

"""The learner that runs a solver on pooled features, and the model that it returns."""

import dataclasses
from typing import Any

import jax
import numpy as np

from rankmatch_jax.data.samples import Samples
from rankmatch_jax.learners.frozen_backbone import FrozenBackbone, extract_pooled_features
from rankmatch_jax.learners.learner import Learner
from rankmatch_jax.learners.solvers.base import Solver, SolverInputs, SolverParams
from rankmatch_jax.models.base import FeatureLookup, Featurizer, Model, serializable
from rankmatch_jax.models.probe import get_pooled_features
from rankmatch_jax.tasks import DISTRIBUTION

FOLD_COUNT = 4


@serializable
class SolverModel(Model):
    """Applies `solver.predict` with `params` to the pooled output of `featurizer`."""

    featurizer: Featurizer
    solver: Solver
    params: SolverParams

    @property
    def featurizers(self) -> tuple[Featurizer, ...]:
        return (self.featurizer,)

    def predict_mean(self, get_features: FeatureLookup) -> Any:
        return self.solver.predict(self.params, self.compute_embeddings(get_features))

    def compute_embeddings(self, get_features: FeatureLookup) -> Any:
        return get_pooled_features(self.featurizers, get_features)

    def get_summary(self) -> dict[str, Any]:
        name = self.solver.tuned_parameter
        return {"chosen": {name: getattr(self.solver, name)}}


def _replace_tuned_parameter(solver: Any, value: float) -> Solver:
    value_type = type(getattr(solver, solver.tuned_parameter))
    return dataclasses.replace(solver, **{solver.tuned_parameter: value_type(value)})


def _tune_solver(solver: Solver, inputs: SolverInputs, folds: list[np.ndarray]) -> Solver:
    """Searches the grid in order, until two values fail to lower the cross-validated error."""
    errors: list[float] = []
    for value in solver.search_grid:
        candidate, error = _replace_tuned_parameter(solver.get_tuning_solver(), value), 0.0
        for fold in folds:
            train_inputs = inputs._replace(
                features=np.delete(inputs.features, fold, 0),
                distributions=np.delete(inputs.distributions, fold, 0),
            )
            params = jax.device_get(candidate.solve(train_inputs))
            predictions = candidate.predict(params, inputs.features[fold])
            error += DISTRIBUTION.compute_row_errors(inputs.distributions[fold], predictions).sum()
        errors.append(error)
        if len(errors) - np.argmin(errors) > 2:
            break
    return _replace_tuned_parameter(solver, solver.search_grid[np.argmin(errors)])


@dataclasses.dataclass(frozen=True)
class SolverLearner(Learner):
    """Runs a solver on unscaled vectors, or on an encoder's pooled output.

    Attributes:
      solver: The method and its settings.
      encoder: The backbone for images or volumes; None for vectors.
      tune: Whether cross-validation chooses `solver.tuned_parameter`.
      seed: For the solver's random initialization.
      max_unlabeled: The maximum number of unlabeled rows that `encoder` encodes.
    """

    solver: Solver
    encoder: FrozenBackbone | None = None
    tune: bool = False
    seed: int = 1
    max_unlabeled: int = 3000

    def fit(self, samples: Samples) -> SolverModel:
        if self.encoder:
            samples = samples.limit_unlabeled(self.max_unlabeled)
        featurizer, features = extract_pooled_features(self.encoder, samples, standardize=False)
        inputs = SolverInputs(
            features=features[samples.labeled],
            distributions=samples.targets[samples.labeled],
            unlabeled_features=features[samples.unlabeled],
            seed=self.seed,
        )
        folds = [np.searchsorted(samples.labeled, fold) for fold in samples.make_folds(FOLD_COUNT)]
        with jax.default_matmul_precision("highest"):
            solver = _tune_solver(self.solver, inputs, folds) if self.tune else self.solver
            params = jax.tree.map(np.asarray, solver.solve(inputs))
        return SolverModel(featurizer=featurizer, solver=solver, params=params)

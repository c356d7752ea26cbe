"""A ridge regression baseline, and an example of a learner that uses only the public API."""

import dataclasses

import numpy as np
from scipy.special import softmax

from rankmatch_jax import UserError, learners


@dataclasses.dataclass(frozen=True)
class RidgeLearner(learners.Learner):
    """A ridge regression on pooled features, with the penalty chosen by leave-one-out error.

    Distributions are fitted as square roots, followed by a softmax with fitted scale and bias.

    Attributes:
      encoder: The run's `model.backbone`; None for vectors.
    """

    encoder: learners.FrozenBackbone | None = None

    def fit(self, samples: learners.Samples) -> learners.Model:
        from sklearn.linear_model import RidgeCV  # Slow to import.

        samples = samples[samples.labeled]
        task, targets = samples.task, samples.targets
        if missing_count := np.isnan(targets).sum():
            raise UserError(
                f"method=ridge needs every target of a labeled row, but {missing_count} of"
                f" {targets.size} values are missing."
            )
        featurizer, features = learners.extract_pooled_features(self.encoder, samples)
        mean, std = features.mean(0), features.std(0)
        std[std == 0] = 1
        penalties = features.shape[1] * np.logspace(-5, 2, 22)
        ridge = RidgeCV(penalties, scoring="neg_mean_squared_error", store_cv_results=True)
        ridge.fit((features - mean) / std, np.sqrt(targets) if task.is_distribution else targets)
        held_out = ridge.cv_results_[..., penalties == ridge.alpha_].reshape(targets.shape)
        weights, bias = (np.atleast_2d(ridge.coef_) / std).T, ridge.intercept_
        if task.is_distribution:
            logits = held_out - bias
            (scale,), bias = learners.fit_logit_mixture(targets, [logits])
            weights, held_out = scale * weights, softmax(scale * logits + bias, axis=-1)
        return learners.make_linear_model(
            featurizer, task, weights, bias, feature_mean=mean, out_of_fold_predictions=held_out
        )

"""The base classes of models and featurizers."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, dataclass_transform

import numpy as np

from rankmatch_jax.data.decoding.input_spec import InputSpec
from rankmatch_jax.data.samples import Inputs
from rankmatch_jax.utils.cache import ArraySource, DiskCache
from rankmatch_jax.utils.errors import UserError

T = TypeVar("T")


@dataclass_transform(eq_default=False)
def serializable(cls: type[T]) -> type[T]:
    """Makes `cls` a frozen dataclass. Each field must be JSON, an array or serializable."""
    return dataclasses.dataclass(frozen=True, eq=False)(cls)


class Featurizer:
    """The first stage of a model. It needs no labels, so its outputs can be cached.

    Attributes:
      decode_size: The size at which images or volumes are decoded for it; 0 for vectors.
      input_name: The part of a sample that it reads; empty if a sample has one input.
    """

    decode_size: Any
    input_name: str = ""

    def __call__(self, x: Any) -> Any:
        """Returns the features of a batch of decoded inputs, `[batch, ...]`."""
        raise NotImplementedError

    def apply(self, x: Any, is_present: Any) -> Any:
        """Like `__call__`, given a `[batch]` mask of the rows that have the input; others are 0."""
        return self.impute_absent(self(x), is_present)

    def impute_absent(self, features: Any, is_present: Any) -> Any:
        """Returns `features` with a substitute in the rows outside the mask `is_present`."""
        return features

    def get_batch_size(self, input_spec: InputSpec) -> int:
        """Returns how many rows fill one call of the network that it runs or that reads it."""
        return 1

    def open_cache(self, input_spec: InputSpec) -> DiskCache | None:
        """Returns the namespace of its outputs, if they are cached vectors of `output_dtype`."""
        return None

    @property
    def output_dtype(self) -> type:
        """The element type of the entries in `open_cache`."""
        return np.float32

    def featurize(self, inputs: Inputs) -> ArraySource:
        """Returns the features of all `inputs`, `[rows, ...]`, cached if they are costly."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class InputPresence(Featurizer):
    """Gives a `[batch]` mask of the rows that have the input `input_name`. It decodes nothing."""

    input_name: str = ""
    decode_size = 0

    def apply(self, x: Any, is_present: Any) -> Any:
        return is_present

    def featurize(self, inputs: Inputs) -> np.ndarray:
        return inputs.get_part(self.input_name).is_present


FeatureLookup = Callable[[Featurizer], Any]  # Returns a featurizer's output for the current batch.


class Model:
    """A trained model. Its methods run on NumPy arrays, and on JAX tracers during export.

    Attributes:
      out_of_fold_predictions: Cross-validated predictions for the labeled training samples,
        `[labeled rows, targets]`, if fitting computed them.
    """

    out_of_fold_predictions: np.ndarray | None = None

    @property
    def featurizers(self) -> tuple[Featurizer, ...]:
        """The featurizers that prediction looks up."""
        raise NotImplementedError

    def predict_mean(self, get_features: FeatureLookup) -> Any:
        """Returns label distributions or expected regression targets, `[batch, targets]`."""
        raise NotImplementedError

    def apply_decision_rule(self, means: Any) -> Any:
        """Converts the result of `predict_mean` to point predictions of the same shape."""
        return means

    def __call__(self, get_features: FeatureLookup) -> Any:
        return self.apply_decision_rule(self.predict_mean(get_features))

    def compute_embeddings(self, get_features: FeatureLookup) -> Any:
        """Returns the input of the model's last stage, `[batch, embedding_dim]`."""
        raise UserError(f"The model {type(self).__name__} has no features.")

    def compute_ood_features(self, get_features: FeatureLookup) -> Any:
        """Returns the features for out-of-distribution detection, `[batch, feature_dim]`."""
        return self.compute_embeddings(get_features)

    def get_submodels(self) -> Mapping[str, "Model"]:
        """Returns the components that can predict on their own, by name."""
        return {}

    def get_summary(self) -> dict[str, Any]:
        """Returns the fitted values that belong in `results.json`."""
        return {}

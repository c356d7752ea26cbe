"""The featurizer that reads one of a sample's named inputs."""

import dataclasses
from typing import Any

import numpy as np

from rankmatch_jax.data.decoding.input_spec import InputSpec, Size
from rankmatch_jax.data.samples import Inputs
from rankmatch_jax.models.base import Featurizer, serializable
from rankmatch_jax.models.batching import iterate_chunks
from rankmatch_jax.models.encoder import FeatureSlice, get_feature_slices
from rankmatch_jax.utils.arrays import get_array_namespace
from rankmatch_jax.utils.cache import ArraySource, DiskCache


@dataclasses.dataclass(frozen=True)
class _ImputedArray:
    """A lazy view of `features` in which the rows outside `is_present` are `imputed_features`."""

    features: ArraySource
    is_present: np.ndarray
    imputed_features: np.ndarray

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        is_present = self.is_present[indices, None]
        return np.where(is_present, self.features[indices], self.imputed_features)


@serializable
class NamedInput(Featurizer):
    """Applies `featurizer` to the input `input_name` of each sample.

    Attributes:
      featurizer: A featurizer of a single input.
      input_name: A key of `InputSpec.parts`.
      imputed_features: The output for an absent input, `[feature_dim]`. If None, `featurizer` is
        applied to zeros.
    """

    featurizer: Any
    input_name: str = ""
    imputed_features: np.ndarray | None = None

    @property
    def decode_size(self) -> Size:  # type: ignore[override]
        return self.featurizer.decode_size

    @property
    def feature_slices(self) -> list[FeatureSlice]:
        return get_feature_slices(self.featurizer)

    @property
    def feature_dim(self) -> int:
        return self.featurizer.feature_dim

    def __call__(self, x: Any) -> Any:
        return self.featurizer(x)

    @property
    def output_dtype(self) -> type:
        return self.featurizer.output_dtype

    def get_batch_size(self, input_spec: InputSpec) -> int:
        return self.featurizer.get_batch_size(input_spec)

    def open_cache(self, input_spec: InputSpec) -> DiskCache | None:
        return self.featurizer.open_cache(input_spec)

    def impute_absent(self, features: Any, is_present: Any) -> Any:
        if self.imputed_features is None:
            return features
        xp = get_array_namespace(features)
        return xp.where(is_present[:, None], features, self.imputed_features)

    def featurize(self, inputs: Inputs) -> Any:
        part = inputs.get_part(self.input_name)
        features = self.featurizer.featurize(part)
        if self.imputed_features is None:
            return features
        return _ImputedArray(features, part.is_present, self.imputed_features)

    def fit_imputation(self, inputs: Inputs) -> "NamedInput":
        """Returns a copy that imputes the mean features of the `inputs` that are present."""
        part = inputs.get_part(self.input_name)
        features, indices = self.featurizer.featurize(part), np.flatnonzero(part.is_present)
        mean = np.zeros(self.feature_dim)
        for chunk in iterate_chunks(len(indices)):
            mean += features[indices[chunk]].sum(0, dtype=float) / len(indices)
        return dataclasses.replace(self, imputed_features=mean.astype(np.float32))

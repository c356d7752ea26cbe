"""The model of a frozen ViT with trained low-rank adapters and a head."""

import dataclasses
import functools
from typing import Any

import numpy as np

from rankmatch_jax.models.base import FeatureLookup, Featurizer, serializable
from rankmatch_jax.models.encoder import SharedWeights
from rankmatch_jax.models.network import NetworkModel
from rankmatch_jax.networks import layers, lora
from rankmatch_jax.networks.registry import Variables


@serializable
class LoraModel(NetworkModel):
    """A network whose `variables` are adapters and a head. Its `frozen_variables` are empty.

    Attributes:
      weights: The backbone's variables, which an `Encoder` of the same backbone shares.
    """

    weights: SharedWeights = dataclasses.field(kw_only=True)

    def _cast_weights(self, kernel_dtype: Any) -> Variables:
        """Returns `weights` by path, with kernels in `kernel_dtype` and the others in float32."""
        return {
            f"backbone/{path}": x.astype(kernel_dtype if path.endswith("/kernel") else np.float32)
            for path, x in self.weights.arrays.items()
        }

    def get_training_weights(self) -> Variables:
        """Returns the frozen variables of the train step, with kernels in the compute dtype."""
        return self._cast_weights(layers.get_compute_dtype(self.network.backbone.precision))

    @functools.cached_property
    def merged_model(self) -> NetworkModel:
        """The equivalent model without adapters, which serves prediction and export."""
        fields = {f.name: getattr(self, f.name) for f in dataclasses.fields(NetworkModel)}
        fields["variables"], fields["frozen_variables"] = lora.merge_adapters(
            self.variables, self._cast_weights(np.float32)
        )
        return NetworkModel(**fields)

    @property
    def featurizers(self) -> tuple[Featurizer, ...]:
        return self.merged_model.featurizers

    def predict_mean(self, get_features: FeatureLookup) -> Any:
        return self.merged_model.predict_mean(get_features)

    def compute_embeddings(self, get_features: FeatureLookup) -> Any:
        return self.merged_model.compute_embeddings(get_features)

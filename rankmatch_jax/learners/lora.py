"""Prepares the frozen weights and the adapters with which a network starts LoRA training."""

import dataclasses

import jax
import numpy as np

from rankmatch_jax.models.encoder import SharedWeights, load_converted_weights
from rankmatch_jax.models.lora import LoraModel
from rankmatch_jax.models.network import NetworkModel
from rankmatch_jax.networks import lora
from rankmatch_jax.networks.head import BackboneWithHead
from rankmatch_jax.networks.registry import Backbone, Variables
from rankmatch_jax.utils import cache


def _share_variables(variables: Variables) -> SharedWeights:
    """Returns the backbone's `variables` as weights in memory, which a run writes on saving."""
    arrays = {
        path.removeprefix("backbone/"): np.asarray(variables[path])
        for path in sorted(variables)
        if path.startswith("backbone/")
    }
    name = cache.hash_values([(path, cache.hash_bytes(x)) for path, x in arrays.items()])
    weights = SharedWeights(name=name, file=cache.get_cache_directory() / f"{name}.safetensors")
    vars(weights)["arrays"] = arrays  # Sets the cached property.
    return weights


@dataclasses.dataclass(frozen=True)
class LoraInitializer:
    """Creates the initial state of a ViT with adapters of `rank`.

    Attributes:
      backbone: Provides the pretrained weights, unless there is an `initial_model`.
      network: The architecture to train.
      input_shape: The shape of one input of the backbone.
    """

    backbone: Backbone
    network: BackboneWithHead
    input_shape: tuple[int, ...]
    rank: int
    seed: int

    def _create_adapters(self, weights: SharedWeights) -> list[Variables]:
        """Returns new adapters for each member."""
        arrays = {f"backbone/{path}": x for path, x in weights.arrays.items()}
        frozen_count = self.network.backbone.frozen_layer_count
        return [
            lora.initialize_adapters(arrays, self.rank, frozen_count, (self.seed, index))
            for index in range(self.network.network_count)
        ]

    def initialize_backbone(
        self, initial_model: NetworkModel | None, initial_variables: Variables
    ) -> tuple[SharedWeights, list[Variables]]:
        """Returns the frozen weights, and the adapters of each member.

        Adapters of `initial_model` are trained further if they have the expected shapes. Otherwise
        `initial_variables`, which are that model's with any adapters merged, are frozen.
        """
        if initial_model is None:
            use_float16 = self.network.backbone.precision != "float32"  # As for an encoder.
            weights = load_converted_weights(self.backbone, self.input_shape, use_float16)
            return weights, self._create_adapters(weights)
        if isinstance(initial_model, LoraModel):
            member = initial_model.network.select_member(initial_model.variables, 0)
            adapters = lora.select_adapters(member)
            expected = self._create_adapters(initial_model.weights)[0]
            if jax.tree.map(np.shape, adapters) == jax.tree.map(np.shape, expected):
                return initial_model.weights, [adapters] * self.network.network_count
        weights = _share_variables(initial_variables)
        return weights, self._create_adapters(weights)

"""A backbone with a linear head, whose variables are one flat dictionary keyed by path."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import Array

from rankmatch_jax.methods.interface import Output
from rankmatch_jax.networks import multi_input
from rankmatch_jax.networks.layers import apply_dropout, make_kernel_initializer
from rankmatch_jax.networks.multi_input import MultiInput
from rankmatch_jax.networks.registry import Variables, infer_shapes
from rankmatch_jax.utils.errors import UserError

HEAD_KERNEL_PATH, HEAD_BIAS_PATH = "head/params/linear/kernel", "head/params/linear/bias"
FEATURE_MEAN_PATH = "head/batch_stats/feature_mean"


def flatten_variables(nested: Any) -> Variables:
    """Converts nested dictionaries to one dictionary keyed by `a/b/c` paths."""
    return traverse_util.flatten_dict(nested, sep="/")


def unflatten_variables(variables: Variables) -> Any:
    """Inverts `flatten_variables`."""
    return traverse_util.unflatten_dict(variables, sep="/")


def split_key(key: Array, count: int) -> list[Array]:
    """Splits a constant `key` at trace time, so that an exported graph has no PRNG operations."""
    with jax.ensure_compile_time_eval():
        return list(jax.random.split(key, count))


@dataclasses.dataclass(frozen=True)
class BackboneWithHead:
    """One network, or an ensemble of networks with the same architecture.

    Attributes:
      backbone: A Linen module called as `backbone(x, train=...)` that returns `[batch, features]`.
        It may have a `batch_stats` collection and use the `dropout` PRNG stream.
      network_count: If above 1, trainable variables and outputs have a leading member axis.
      dropout: The dropout rate before the head.
      slice_volumes: Whether the backbone is 2D, and reads the slices of volumes.
      multi_input_count: The number of images or volumes in a `MultiInput`, which share the
        backbone; 0 if the input is one array.
      metadata_dim: The width of the metadata in a `MultiInput`.
    """

    backbone: nn.Module
    target_count: int
    outputs_per_target: int = 1
    network_count: int = 1
    dropout: float = 0.0
    slice_volumes: bool = False
    multi_input_count: int = 0
    metadata_dim: int = 0

    @property
    def _backbone_rows_per_sample(self) -> int:
        return max(self.multi_input_count, 1) * (3 if self.slice_volumes else 1)

    def get_backbone_shape(self, shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
        """Returns the shape of one input of the backbone, given that of each input of a sample."""
        shape = multi_input.get_common_shape(shapes)
        return (max(shape), max(shape), 3) if self.slice_volumes else shape

    def _make_head(self, init_std: float | None = None) -> nn.Module:
        output_count = self.target_count * self.outputs_per_target
        dense = nn.Dense(output_count, kernel_init=make_kernel_initializer(init_std, 0.1))
        return _LinearHead(dense, self.dropout)

    def select_member(self, variables: Variables, index: int) -> Variables:
        """Returns the variables of ensemble member `index`."""
        if self.network_count == 1:
            return variables
        return {path: value[index] for path, value in variables.items()}

    def _apply_member(
        self, variables: Variables, frozen_variables: Variables, x: Any, key: Array, train: bool
    ) -> tuple[Output, Variables]:
        tree = unflatten_variables(variables | frozen_variables)
        backbone_key, head_key = split_key(key, 2)
        batch = multi_input.interleave_batches(x.pixels) if isinstance(x, MultiInput) else x
        features, updates = self.backbone.apply(
            tree.get("backbone", {}),
            multi_input.extract_slices(batch) if self.slice_volumes else batch,
            train=train,
            rngs={"dropout": backbone_key},
            mutable="batch_stats",
        )
        features = features.astype(jnp.float32)
        if self._backbone_rows_per_sample > 1:
            features = features.reshape(-1, self._backbone_rows_per_sample * features.shape[1])
        updates = flatten_variables({"backbone": updates})
        if isinstance(x, MultiInput):
            features, updates[FEATURE_MEAN_PATH] = multi_input.fuse_features(
                x, features, variables[FEATURE_MEAN_PATH], train
            )
        y: Any = self._make_head().apply(tree["head"], features, train, rngs={"dropout": head_key})
        batch_stats = {path: value for path, value in updates.items() if path in variables}
        return Output(y[:, : self.target_count], y[:, self.target_count :], features), batch_stats

    def apply(
        self,
        variables: Variables,
        frozen_variables: Variables,
        x: Array | MultiInput,
        key: Array,
        train: bool,
        has_member_axis: bool = False,
    ) -> tuple[Output, Variables]:
        """Runs the forward pass of every member.

        Args:
          variables: The trainable variables.
          frozen_variables: The variables of frozen layers, which the members share.
          x: `[batch, *input_shape]`, or a `MultiInput`.
          key: The PRNG key for dropout.
          train: Whether BatchNorm uses and updates batch statistics.
          has_member_axis: Whether `x` has a leading axis with a batch for each member.

        Returns:
          The outputs, and the updated batch statistics among `variables`.
        """
        if self.network_count == 1:
            return self._apply_member(variables, frozen_variables, x, key, train)
        results = []  # `vmap` would create grouped convolutions, which are slow.
        for index, member_key in enumerate(split_key(key, self.network_count)):
            member = self.select_member(variables, index)
            inputs = jax.tree.map(operator.itemgetter(index), x) if has_member_axis else x
            results.append(self._apply_member(member, frozen_variables, inputs, member_key, train))
        return jax.tree.map(lambda *arrays: jnp.stack(arrays), *results)

    def initialize_variables(
        self,
        shape: tuple[int, ...],
        seed: int,
        head_init_std: float | None,
        pretrained: Variables,
        adapters: Sequence[Variables] = (),
    ) -> Variables:
        """Initializes the variables of every member.

        Args:
          shape: The shape of one input of the backbone.
          seed: The seed of the random variables.
          head_init_std: The standard deviation of the head's kernel; None for the default.
          pretrained: Empty, or all of the backbone's variables and optionally the head's.
          adapters: Each member's LoRA adapters, which take the place of the backbone's variables.
            `pretrained` then has at most the head's.

        Returns:
          `pretrained`, and random values for the other variables, as host arrays.
        """
        include_backbone = not (pretrained or adapters)
        initialize = functools.partial(
            _init_variables, self, head_init_std, shape, include_backbone
        )
        members = [
            jax.device_get(initialize(np.uint32(seed), index)) | pretrained | member_adapters
            for index, member_adapters in enumerate(adapters or [{}] * self.network_count)
        ]
        if self.network_count == 1:
            return members[0]
        return jax.tree.map(lambda *arrays: np.stack(arrays), *members)


class _LinearHead(nn.Module):
    linear: nn.Module
    dropout: float

    @nn.compact
    def __call__(self, features: Array, train: bool) -> Array:
        return self.linear(apply_dropout(features, self.dropout, train))


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _init_variables(
    network: BackboneWithHead,
    head_init_std: float | None,
    shape: tuple[int, ...],
    include_backbone: bool,
    seed: int,
    member_index: int,
) -> Variables:
    """Returns random variables of one member's head, and optionally of its backbone."""
    head_key, backbone_key = jax.random.split(
        jax.random.fold_in(jax.random.key(seed), member_index)
    )
    features = infer_shapes(network.backbone, shape)[0]
    if features.ndim != 2:
        raise UserError(f"The backbone returns shape {features.shape}, expected [batch, features].")
    head = network._make_head(head_init_std)
    feature_dim = features.shape[1] * network._backbone_rows_per_sample
    tree = {"head": head.init(head_key, jnp.zeros((1, feature_dim)), False)}
    if include_backbone:
        tree["backbone"] = network.backbone.init(backbone_key, jnp.zeros((1, *shape)), train=False)
    variables = flatten_variables(tree)
    if network.multi_input_count:
        # The metadata's weights start at 0, so the initial outputs do not depend on it.
        padding = ((0, network.metadata_dim), (0, 0))
        variables[HEAD_KERNEL_PATH] = jnp.pad(variables[HEAD_KERNEL_PATH], padding)
        variables[FEATURE_MEAN_PATH] = jnp.zeros(feature_dim)
    return variables

"""The model of a trained network, and the scaling of its regression targets."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rankmatch_jax.data.decoding.input_spec import METADATA_INPUT
from rankmatch_jax.models import local_sharding
from rankmatch_jax.models.base import (
    FeatureLookup,
    Featurizer,
    InputPresence,
    Model,
    serializable,
)
from rankmatch_jax.models.batching import Batch
from rankmatch_jax.models.named_input import NamedInput
from rankmatch_jax.networks.cpu_kernels import cpu_ops
from rankmatch_jax.networks.head import BackboneWithHead, split_key
from rankmatch_jax.networks.multi_input import MultiInput
from rankmatch_jax.networks.registry import Variables
from rankmatch_jax.tasks import Task
from rankmatch_jax.utils.arrays import get_array_namespace, is_traced

DROPOUT_PASS_COUNT = 10


@serializable
class TargetScaler:
    """Computes `(y - offset) / scale` per target, after `sqrt(y)` where `sqrt_mask` is True."""

    offset: np.ndarray
    scale: np.ndarray
    sqrt_mask: np.ndarray

    def transform(self, y: np.ndarray) -> np.ndarray:
        return (np.where(self.sqrt_mask, np.sqrt(y.clip(0)), y) - self.offset) / self.scale

    def inverse_transform(self, values: Any) -> Any:
        xp, y = get_array_namespace(values), values * self.scale + self.offset
        return xp.where(self.sqrt_mask, xp.maximum(y, 0) ** 2, y)


def fit_target_scaler(targets: np.ndarray, unit_range: bool, compress: bool) -> TargetScaler:
    """Fits the scaling of regression targets.

    Args:
      targets: `[rows, targets]`; NaN where missing.
      unit_range: Whether to scale to [0, 1] instead of zero mean and unit standard deviation.
      compress: Whether to take the square root of positive targets that span more than a factor of
        10, such as ages, whose errors grow with their magnitude.

    Returns:
      The scaler. A constant target has a scale of 1.
    """
    y = np.ma.masked_invalid(targets)
    sqrt_mask = (compress & (y.min(0) > 0) & (y.max(0) > 10 * y.min(0))).filled(False)
    y = np.ma.where(sqrt_mask, np.sqrt(np.abs(y)), y)
    span = (y.max(0) - y.min(0)).filled(0)
    offset, scale = (y.min(0), span) if unit_range else (y.mean(0), y.std(0).filled(0))
    return TargetScaler(
        offset=offset.filled(0), scale=np.where(span > 0, scale, 1), sqrt_mask=sqrt_mask
    )


def _compute_outputs(
    network: BackboneWithHead,
    task: Task,
    variables: tuple[Variables, Variables],
    x: Array | MultiInput,
) -> tuple[Array, Array]:
    """Returns the members' mean predictions and member 0's features, averaged over dropout masks.

    `variables` holds the trained and the frozen variables.
    """
    x = jax.tree.map(lambda array: array.astype(jnp.float32), x)

    def run_pass(key: Array) -> tuple[Array, Array]:
        output, _ = network.apply(*variables, x, key, False)
        if network.network_count == 1:
            return task.link(output.values), output.features
        return task.link(output.values).mean(0), output.features[0]

    with jax.ensure_compile_time_eval():
        key = jax.random.key(0)
    if not network.dropout:
        return run_pass(key)
    if cpu_ops.export_mode.get():
        passes = map(run_pass, split_key(key, DROPOUT_PASS_COUNT))
        return jax.tree.map(lambda *y: sum(y, jnp.zeros(())) / DROPOUT_PASS_COUNT, *passes)
    outputs = jax.lax.map(run_pass, jax.random.split(key, DROPOUT_PASS_COUNT))
    return jax.tree.map(lambda y: y.mean(0), outputs)


@serializable
class NetworkModel(Model):
    """A backbone with a linear head.

    Attributes:
      featurizer: Scales vectors, or resizes each image or volume.
      variables: The exponential moving average (EMA) of the trained variables.
      augmentations: Whether each tested key under `augment` preserves the targets.
      input_names: The image or volume inputs of a `MultiInputSpec`; empty for a single input.
      metadata_scaler: Scales the metadata input, if there is one.
    """

    featurizer: Featurizer
    network: BackboneWithHead
    task: Task
    variables: Variables
    frozen_variables: Variables
    target_scaler: TargetScaler | None
    augmentations: Mapping[str, bool] = dataclasses.field(default_factory=dict)
    input_names: tuple[str, ...] = ()
    metadata_scaler: Featurizer | None = None

    @functools.cached_property
    def _named_featurizers(self) -> tuple[Featurizer, ...]:
        featurizers = dict.fromkeys(self.input_names, self.featurizer)
        if self.metadata_scaler:
            featurizers[METADATA_INPUT] = self.metadata_scaler
        return tuple(NamedInput(input_name=name, featurizer=x) for name, x in featurizers.items())

    @property
    def featurizers(self) -> tuple[Featurizer, ...]:
        return self._named_featurizers or (self.featurizer,)

    def _get_inputs(self, get_features: FeatureLookup) -> Any:
        """Returns the network's inputs for a batch, with pixels as uint8 unless they are traced."""

        def get_array(featurizer: Featurizer) -> Any:
            x = get_features(featurizer)
            return (
                x if is_traced(x) else x.astype(np.uint8 if featurizer.decode_size else np.float32)
            )

        arrays = [get_array(featurizer) for featurizer in self.featurizers]
        if not self.input_names:
            return arrays[0]
        masks = [get_features(InputPresence(input_name=name)) for name in self.input_names]
        return MultiInput(
            pixels=tuple(arrays[: len(self.input_names)]),
            is_present=get_array_namespace(arrays[0]).stack(masks, axis=1),
            metadata=arrays[-1] if self.metadata_scaler else None,
        )

    @functools.cached_property
    def _device_variables(self) -> tuple[Variables, Variables]:
        return local_sharding.replicate_locally((self.variables, self.frozen_variables))

    def _apply_network(self, get_features: FeatureLookup) -> tuple[Any, Any]:
        """Returns the predictions and the features. The network runs once for each `Batch`."""

        def compute_outputs() -> tuple[Any, Any]:
            x, arguments = self._get_inputs(get_features), (self.network, self.task)
            if is_traced(jax.tree.leaves(x)[0]):
                return _compute_outputs(*arguments, (self.variables, self.frozen_variables), x)
            values, features = local_sharding.apply_in_batches(
                _compute_outputs, arguments, self._device_variables, x
            )
            return values.astype(np.float64), features.astype(np.float64)

        if isinstance(get_features, Batch):
            return get_features.memoize_result(self, compute_outputs)
        return compute_outputs()

    def predict_mean(self, get_features: FeatureLookup) -> Any:
        values, _ = self._apply_network(get_features)
        return self.target_scaler.inverse_transform(values) if self.target_scaler else values

    def compute_embeddings(self, get_features: FeatureLookup) -> Any:
        return self._apply_network(get_features)[1]

    def compute_ood_features(self, get_features: FeatureLookup) -> Any:
        if self.featurizer.decode_size:
            return self.compute_embeddings(get_features)
        return get_features(self.featurizer)

    def get_summary(self) -> dict[str, Any]:
        return {"views": dict(self.augmentations)} if self.augmentations else {}

"""ResNets for images and volumes.

Reference: He et al., "Deep residual learning for image recognition", CVPR 2016.
"""

import functools
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from rankmatch_jax.networks import layers
from rankmatch_jax.networks.cpu_kernels import cpu_ops


class ConvNorm(nn.Module):
    """A convolution followed by BatchNorm with PyTorch's default momentum."""

    features: int
    kernel_size: int
    stride: int | tuple[int, ...]
    dtype: Any

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        strides = (self.stride,) * (x.ndim - 2) if isinstance(self.stride, int) else self.stride
        x = layers.Conv(self.features, self.kernel_size, strides, self.dtype, name="conv")(x)
        return nn.BatchNorm(not train, momentum=0.9, dtype=x.dtype, name="bn")(x)


class Stage(nn.Module):
    """`block_count` residual blocks of equal width. Only the first block applies `stride`."""

    width: int
    block_count: int
    stride: int
    bottleneck: bool
    dtype: Any

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        conv_norm = functools.partial(ConvNorm, dtype=self.dtype)
        for block_index in range(self.block_count):
            stride = self.stride if block_index == 0 else 1
            if self.bottleneck:
                conv_specs = [(self.width, 1, 1), (self.width, 3, stride), (4 * self.width, 1, 1)]
            else:
                conv_specs = [(self.width, 3, stride), (self.width, 3, 1)]
            y = x
            for index, (features, kernel_size, conv_stride) in enumerate(conv_specs, 1):
                layer = conv_norm(features, kernel_size, conv_stride, name=f"{block_index}_{index}")
                y = layer(y if index == 1 else nn.relu(y), train)
            if x.shape[-1] != y.shape[-1] or stride != 1:
                x = conv_norm(y.shape[-1], 1, stride, name=f"{block_index}_shortcut")(x, train)
            x = nn.relu(x + y)
        return x


def _max_pool(x: Array) -> Array:
    rank, is_export = x.ndim - 2, cpu_ops.export_mode.get()
    if is_export and rank == 2:
        # The ONNX exporter drops the padding of `nn.max_pool`. `x` is non-negative.
        padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
        return nn.max_pool(padded, window_shape=(3, 3), strides=(2, 2))
    if cpu_ops.is_cpu_backend() or is_export:
        return cpu_ops.max_pool(x)
    return nn.max_pool(x, window_shape=(3,) * rank, strides=(2,) * rank, padding=((1, 1),) * rank)


class ResNet(nn.Module):
    """Maps images or volumes in [0, 255] to average-pooled features.

    The stem is `layer0`, and the stages are `layer1` and up.

    Attributes:
      stage_sizes: The number of residual blocks in each stage.
      bottleneck: Whether to use bottleneck blocks, which output 4 times their width.
      stem: The number of output channels of the stem.
      widths: The number of channels of the 3x3 convolutions in each stage.
      mean: The channel means for `normalize_pixels`. Volumes are only divided by 255.
      std: The channel standard deviations for `normalize_pixels`.
      frozen_layer_count: The number of lowest layers whose BatchNorm statistics are not updated.
      dropout: The dropout rate after each stage.
      precision: The dtype of the convolutions.
    """

    stage_sizes: tuple[int, ...]
    bottleneck: bool = False
    stem: int = 64
    widths: tuple[int, ...] = (64, 128, 256, 512)
    mean: layers.Color = layers.IMAGENET_MEAN
    std: layers.Color = layers.IMAGENET_STD
    frozen_layer_count: int = 0
    dropout: float = 0.0
    precision: layers.Precision = "auto"

    @property
    def depth(self) -> int:
        return len(self.stage_sizes)

    def __call__(self, x: Array, train: bool = False) -> Array:
        return self.encode(x, train)[0]

    @nn.compact
    def encode(self, x: Array, train: bool = False) -> tuple[Array, list[Array]]:
        """Returns the pooled features and each stage's `[batch, positions, channels]` output."""
        dtype = layers.get_compute_dtype(self.precision)
        is_volume = x.ndim == 5
        x = x / 255 if is_volume else layers.normalize_pixels(x, self.mean, self.std)
        stem = ConvNorm(self.stem, 7, (1, 2, 2) if is_volume else (2, 2), dtype, name="layer0")
        x = _max_pool(nn.relu(stem(x, train and self.frozen_layer_count == 0)))
        feature_maps = []
        for index, (width, size) in enumerate(zip(self.widths, self.stage_sizes, strict=True), 1):
            stage = Stage(width, size, min(index, 2), self.bottleneck, dtype, name=f"layer{index}")
            x = stage(x, train and index >= self.frozen_layer_count)
            x = layers.apply_dropout(x, self.dropout, train)
            feature_maps.append(x.reshape(x.shape[0], -1, x.shape[-1]))
        return x.astype(jnp.float32).mean(tuple(range(1, x.ndim - 1))), feature_maps

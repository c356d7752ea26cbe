"""Wide residual networks for small images, the usual backbone of semi-supervised benchmarks.

Reference: Zagoruyko and Komodakis, "Wide residual networks", BMVC 2016. The leaky ReLU is from
Oliver et al., "Realistic evaluation of deep semi-supervised learning algorithms", NeurIPS 2018.
"""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from rankmatch_jax.networks import layers


def _normalize_and_activate(x: Array, train: bool, name: str) -> Array:
    return nn.leaky_relu(nn.BatchNorm(not train, momentum=0.9, dtype=x.dtype, name=name)(x), 0.1)


class PreActivationBlock(nn.Module):
    """Two 3x3 convolutions, each after BatchNorm and an activation, and a shortcut."""

    width: int
    stride: int
    dtype: Any

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        strides = (self.stride, self.stride)
        y = _normalize_and_activate(x, train, "bn1")
        if x.shape[-1] != self.width or self.stride != 1:
            x = layers.Conv(self.width, 1, strides, self.dtype, name="shortcut")(y)
        y = layers.Conv(self.width, 3, strides, self.dtype, name="conv1")(y)
        y = _normalize_and_activate(y, train, "bn2")
        return x + layers.Conv(self.width, 3, (1, 1), self.dtype, name="conv2")(y)


class WideResNet(nn.Module):
    """WRN-`n`-`k`, with `n = 6 block_count + 4`. Maps images in [0, 255] to pooled features.

    The stem is `layer0`, and the blocks are `layer1` and up.

    Attributes:
      block_count: The number of residual blocks in each of the three stages.
      width_factor: `k`. The stages have `16 k`, `32 k` and `64 k` channels.
      dropout: The dropout rate after each stage.
      precision: The dtype of the convolutions.
    """

    block_count: int = 4
    width_factor: int = 2
    dropout: float = 0.0
    precision: layers.Precision = "auto"

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        dtype = layers.get_compute_dtype(self.precision)
        x = layers.normalize_pixels(x, layers.IMAGENET_MEAN, layers.IMAGENET_STD)
        x = layers.Conv(16, 3, (1, 1), dtype, name="layer0")(x)
        for stage_index in range(3):
            width = 16 * self.width_factor * 2**stage_index
            for block_index in range(self.block_count):
                stride = 2 if stage_index and not block_index else 1
                name = f"layer{1 + stage_index * self.block_count + block_index}"
                x = PreActivationBlock(width, stride, dtype, name=name)(x, train)
            x = layers.apply_dropout(x, self.dropout, train)
        return _normalize_and_activate(x, train, "norm").astype(jnp.float32).mean((1, 2))

"""Small backbones that train from scratch."""

import flax.linen as nn
from jax import Array

from rankmatch_jax.networks.cpu_kernels import cpu_ops
from rankmatch_jax.networks.layers import apply_dropout, make_kernel_initializer


class MLP(nn.Module):
    """A multilayer perceptron with ReLU activations, for feature vectors.

    Attributes:
      hidden: The width of each layer. If it is empty, the model with its head is linear.
      init_std: The standard deviation of the initial kernels; None scales them by the fan-in.
      dropout: The dropout rate after each layer.
    """

    hidden: tuple[int, ...]
    init_std: float | None = None
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        initializer = make_kernel_initializer(self.init_std)
        for index, width in enumerate(self.hidden):
            x = nn.Dense(width, kernel_init=initializer, name=f"layer{index}")(x)
            x = apply_dropout(nn.relu(x), self.dropout, train)
        return x


def _downsample_volumes(x: Array, kernel: Array, *_args: object, **_kwargs: object) -> Array:
    """Adapts `cpu_ops.downsample_volumes` to the signature of `lax.conv_general_dilated`."""
    return cpu_ops.downsample_volumes(x, kernel)


class CNN(nn.Module):
    """Stride-2 convolutions and one dense layer, for small images or volumes in [0, 255]."""

    dropout: float = 0.0

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        x, index, convolve = x / 127.5 - 1, 0, None
        if x.ndim == 5 and cpu_ops.is_cpu_backend():  # XLA's gradients are 10 to 30 times slower.
            convolve = _downsample_volumes
        # The longer side of an image, or the first axis of a volume, determines the depth.
        while max(x.shape[1:3] if x.ndim == 4 else x.shape[1:2]) > 4:
            features, kernel_size = min(32 * 2**index, 128), (4,) * (x.ndim - 2)
            x = nn.Conv(
                features, kernel_size, 2, conv_general_dilated=convolve, name=f"layer{index}"
            )(x)
            x = apply_dropout(nn.relu(nn.LayerNorm()(x)), self.dropout, train)
            index += 1
        return nn.relu(nn.Dense(128, name=f"layer{index}")(x.reshape(x.shape[0], -1)))

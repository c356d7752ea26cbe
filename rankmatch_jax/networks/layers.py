"""Layers that the backbones share."""

from collections.abc import Callable
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from rankmatch_jax.networks.cpu_kernels import cpu_ops

Precision = Literal["auto", "float32", "bfloat16"]
Color = tuple[float, float, float]

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
LORA_A, LORA_B = "lora_a", "lora_b"  # The names of an adapter's factors.


def has_fast_bfloat16_gpu() -> bool:
    """Returns whether the first local device is an NVIDIA GPU of the Ampere generation or later."""
    capability = str(getattr(jax.local_devices()[0], "compute_capability", "0"))
    return capability.replace(".", "").isdigit() and float(capability) >= 8


def get_compute_dtype(precision: Precision) -> Any:
    """Returns the dtype of matrix products. "auto" selects bfloat16 if the device supports it."""
    if cpu_ops.export_mode.get():
        return jnp.dtype("float32")
    if precision != "auto":
        return jnp.dtype(precision)
    is_supported = cpu_ops.has_bfloat16() if cpu_ops.is_cpu_backend() else has_fast_bfloat16_gpu()
    return jnp.dtype("bfloat16" if is_supported else "float32")


def _apply_kernel(x: Array, kernel: Array, dtype: Any) -> Array:
    if not cpu_ops.is_cpu_backend():
        return x.astype(dtype) @ kernel.astype(dtype)
    if dtype == jnp.bfloat16:
        return cpu_ops.apply_dense(x, kernel, dtype)
    # XLA computes the kernel's gradient faster if it sums over one axis.
    rows = x.reshape(-1, x.shape[-1]).astype(dtype)
    return (rows @ kernel.astype(dtype)).reshape(*x.shape[:-1], kernel.shape[1])


class Dense(nn.Module):
    """A linear layer that multiplies in `dtype`. On a CPU, its output is always float32.

    If its variables include an adapter from `lora.initialize_adapters`, it adds `(x A) B`.
    """

    features: int
    dtype: Any = jnp.float32
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (x.shape[-1], self.features))
        params = self.variables["params"]
        adapter = (params[LORA_A], params[LORA_B]) if LORA_A in params else None
        if adapter and cpu_ops.is_cpu_backend():
            # In the backward pass, this orders the adapter's gradients before those of lower
            # layers. XLA's CPU scheduler would defer them, and keep their inputs in memory.
            x, adapter = jax.lax.optimization_barrier((x, adapter))
        y = _apply_kernel(x, kernel, self.dtype)
        if adapter:
            y += _apply_kernel(_apply_kernel(x, adapter[0], self.dtype), adapter[1], self.dtype)
        if not self.use_bias:
            return y
        return y + self.param("bias", nn.initializers.zeros, (self.features,)).astype(y.dtype)


class Conv(nn.Module):
    """A 2D or 3D convolution without a bias, padded by `kernel_size // 2` as in PyTorch.

    It multiplies in `dtype`. On a CPU, its output is always float32.
    """

    features: int
    kernel_size: int
    strides: tuple[int, ...]
    dtype: Any

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (*[self.kernel_size] * len(self.strides), x.shape[-1], self.features)
        initializer = nn.initializers.variance_scaling(2.0, "fan_out", "normal")
        kernel = self.param("kernel", initializer, shape)
        if cpu_ops.is_cpu_backend():
            return cpu_ops.convolve(x.astype(jnp.float32), kernel, self.strides, self.dtype)
        x, kernel = x.astype(self.dtype), kernel.astype(self.dtype)
        return cpu_ops.convolve_standard(x, kernel, self.strides)


def normalize_pixels(images: Array, mean: Color, std: Color) -> Array:
    """Computes `(images / 255 - mean) / std`, the input scale of pretrained weights.

    Args:
      images: RGB values in [0, 255], `[..., 3]`.
      mean: The mean of each channel on a scale of 0 to 1.
      std: The standard deviation of each channel on the same scale.

    Returns:
      The normalized images, `[..., 3]`.
    """
    return (images / 255 - jnp.array(mean)) / jnp.array(std)


def make_kernel_initializer(std: float | None, scale: float = 1.0) -> Callable[..., Array]:
    """Returns a normal initializer with `std`, or with variance `scale / fan_in` if it is None."""
    if std is None:
        return nn.initializers.variance_scaling(scale, "fan_in", "normal")
    return nn.initializers.normal(std)


class Dropout(nn.Module):
    """Monte Carlo dropout, which is also active at inference.

    With `train=False`, a batch shares one mask, so a prediction does not depend on the sample's
    index in the batch. Flax derives the mask's key from the class name: do not rename it.
    """

    rate: float

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        shape = x.shape if train else (1, *x.shape[1:])
        with jax.ensure_compile_time_eval():  # An exported graph stores the masks as constants.
            keep_mask = jax.random.bernoulli(self.make_rng("dropout"), 1 - self.rate, shape)
        return x * keep_mask.astype(x.dtype) / (1 - self.rate)


def apply_dropout(x: Array, rate: float, train: bool) -> Array:
    """Applies `Dropout` inside a compact module.

    Args:
      x: Activations, `[batch, ...]`.
      rate: The probability of zeroing an activation. At 0, no random key is needed.
      train: Whether each sample has an independent mask.

    Returns:
      The masked and rescaled activations, `[batch, ...]`.
    """
    return Dropout(rate)(x, train) if rate else x

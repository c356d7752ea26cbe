"""Featurizers without a network: they resize images, and impute and scale feature vectors."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from rankmatch_jax.data import outliers
from rankmatch_jax.data.decoding.input_spec import InputSpec, Size, get_height_and_width
from rankmatch_jax.data.samples import Inputs
from rankmatch_jax.models import local_sharding
from rankmatch_jax.models.base import Featurizer, serializable
from rankmatch_jax.models.batching import encode_rows
from rankmatch_jax.utils import cache
from rankmatch_jax.utils.arrays import get_array_namespace


@functools.cache
def make_bicubic_matrix(input_size: int, output_size: int) -> np.ndarray:
    """Returns the `[output_size, input_size]` matrix of Pillow's bicubic filter along one axis."""
    identity = Image.fromarray(np.eye(input_size, dtype=np.float32))
    return np.asarray(identity.resize((input_size, output_size), Image.Resampling.BICUBIC))


def resize_images(images: Any, size: Size) -> Any:
    """Resizes images to `[batch, height, width, 3]` with Pillow's bicubic filter."""
    xp, (height, width) = get_array_namespace(images), get_height_and_width(size)
    batch_size, input_height, input_width, _ = images.shape
    if (input_height, input_width) == (height, width):
        return images
    x = images.astype(np.float32).reshape(batch_size, input_height, input_width * 3)
    x = make_bicubic_matrix(input_height, height) @ x
    x = x.reshape(batch_size, height, input_width, 3).swapaxes(2, 3).reshape(-1, input_width)
    x = x @ make_bicubic_matrix(input_width, width).T
    return xp.clip(xp.floor(x + 0.5), 0, 255).reshape(batch_size, height, 3, width).swapaxes(2, 3)


@serializable
class ImageResizer(Featurizer):
    """Resizes images from `decode_size` to `size`. For volumes the two sizes are equal."""

    size: Size
    decode_size: Size

    def __call__(self, x: Any) -> Any:
        return x if self.size == self.decode_size else resize_images(x, self.size)

    def get_batch_size(self, input_spec: InputSpec) -> int:
        return local_sharding.get_batch_size(math.prod(input_spec.get_shape(self.size)))

    def featurize(self, inputs: Inputs) -> cache.CachedArray:
        if self.size == self.decode_size:
            return inputs.decode(self.size)

        def resize_rows(indices: np.ndarray) -> Iterator[np.ndarray]:
            rows = inputs.iterate_decoded(self.decode_size, indices)
            return encode_rows(self, rows, len(indices), batch_size=32, description="Decoding")

        disk_cache = cache.DiskCache("pixels", inputs.input_spec, self.decode_size, self.size)
        shape = inputs.input_spec.get_shape(self.size)
        return cache.CachedArray(disk_cache, inputs.digests, shape, np.uint8, resize_rows)


@serializable
class VectorScaler(Featurizer):
    """Replaces NaN by `imputed_value`, clips to the bounds, and computes `(x - offset) / scale`.

    All fields have shape `[feature_dim]`.
    """

    imputed_value: np.ndarray
    lower_bound: np.ndarray
    upper_bound: np.ndarray
    offset: np.ndarray
    scale: np.ndarray
    decode_size = 0

    @property
    def feature_dim(self) -> int:
        return len(self.offset)

    def __call__(self, x: Any) -> Any:
        xp = get_array_namespace(x)
        imputed = xp.where(xp.isnan(x), self.imputed_value, x)
        return (xp.clip(imputed, self.lower_bound, self.upper_bound) - self.offset) / self.scale

    def featurize(self, inputs: Inputs) -> np.ndarray:
        return self(inputs.values)


def fit_vector_scaler(features: np.ndarray, standardize: bool = True) -> VectorScaler:
    """Fits a scaler to `[rows, feature_dim]` features, or to evenly spaced rows of many.

    Without `standardize`, the scaler only imputes and clips.
    """
    observed = np.ma.masked_invalid(features[:: features.size // outliers.MAX_SAMPLED_VALUES + 1])
    mean = observed.mean(0).filled(0)
    is_scaled = (observed.max(0) > observed.min(0)).filled(False) & standardize
    lower_bound, upper_bound = outliers.compute_outlier_bounds(features)
    return VectorScaler(
        imputed_value=mean,
        lower_bound=lower_bound,
        upper_bound=upper_bound,
        offset=mean if standardize else np.zeros_like(mean),
        scale=np.where(is_scaled, observed.std(0).filled(0), 1),
    )

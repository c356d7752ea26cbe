"""Featurizers of volumes that need no 3D network: central slices, and block means of voxels."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from rankmatch_jax.data.decoding.input_spec import InputSpec, Size, get_height_and_width
from rankmatch_jax.data.samples import Inputs
from rankmatch_jax.models.base import Featurizer, serializable
from rankmatch_jax.models.batching import encode_rows
from rankmatch_jax.models.encoder import FeatureSlice
from rankmatch_jax.models.featurizers import make_bicubic_matrix
from rankmatch_jax.utils import cache
from rankmatch_jax.utils.arrays import get_array_namespace, is_traced

VOLUME_DECODE_SIZE = 112
_VOLUME_CHUNK_SIZE = 16


def extract_central_slices(volumes: Any, axis: int, size: Size) -> Any:
    """Returns each volume's central slice as an RGB image, with superior or anterior on top.

    Args:
      volumes: `[batch, right, anterior, superior, 1]`, from 0 to 255.
      axis: The normal of the slice: 0 for sagittal, 1 for coronal and 2 for axial.
      size: The size to which the slice is stretched.

    Returns:
      `[batch, height, width, 3]`, uint8 unless it is traced.
    """
    xp, (height, width) = get_array_namespace(volumes), get_height_and_width(size)
    index = (*[slice(None)] * (axis + 1), volumes.shape[axis + 1] // 2)
    x = volumes[index][..., 0].swapaxes(1, 2)[:, ::-1].astype(np.float32)
    x = make_bicubic_matrix(x.shape[1], height) @ x @ make_bicubic_matrix(x.shape[2], width).T
    images = xp.stack([xp.clip(xp.floor(x + 0.5), 0, 255)] * 3, axis=-1)
    return images if is_traced(images) else images.astype(np.uint8)


@serializable
class VolumeSlices(Featurizer):
    """Applies a 2D encoder to the central slice of each volume along one axis.

    Attributes:
      featurizer: An `Encoder` of images.
      axis: See `extract_central_slices`.
      decode_size: The length of the longest axis of a decoded volume.
    """

    featurizer: Any
    axis: int
    decode_size: int

    @property
    def feature_slices(self) -> list[FeatureSlice]:
        return self.featurizer.feature_slices

    @property
    def feature_dim(self) -> int:
        return self.featurizer.feature_dim

    def __call__(self, x: Any) -> Any:
        return self.featurizer(extract_central_slices(x, self.axis, self.featurizer.decode_size))

    @property
    def output_dtype(self) -> type:
        return self.featurizer.output_dtype

    def get_batch_size(self, input_spec: InputSpec) -> int:
        return self.featurizer.get_batch_size(input_spec)

    def open_cache(self, input_spec: InputSpec) -> cache.DiskCache:
        return self.featurizer.open_cache(input_spec, self.decode_size, self.axis)

    def featurize(self, inputs: Inputs) -> cache.CachedArray:
        spec, encoder = inputs.input_spec, self.featurizer

        def compute_rows(indices: np.ndarray) -> Iterator[np.ndarray]:
            slices = (
                extract_central_slices(volume[None], self.axis, encoder.decode_size)[0]
                for volume in inputs.iterate_decoded(self.decode_size, indices)
            )
            return encode_rows(encoder, slices, len(indices), self.get_batch_size(spec))

        shape, dtype = (self.feature_dim,), self.output_dtype
        return cache.CachedArray(self.open_cache(spec), inputs.digests, shape, dtype, compute_rows)


@serializable
class CoarseVoxels(Featurizer):
    """Averages cubic blocks of voxels. For registered scans, each mean is one anatomical region.

    Attributes:
      decode_size: The length of the longest axis of a decoded volume.
      volume_shape: The three spatial dimensions of a decoded volume.
      block_size: The side length of a block. Blocks at the upper ends may be smaller.
    """

    decode_size: int
    volume_shape: tuple[int, ...]
    block_size: int = 4

    @property
    def feature_slices(self) -> list[FeatureSlice]:
        return [FeatureSlice("voxels", 0, columns=slice(0, self.feature_dim), grid_size=1)]

    @property
    def feature_dim(self) -> int:
        return math.prod(math.ceil(length / self.block_size) for length in self.volume_shape)

    def __call__(self, x: Any) -> Any:
        x = x[..., 0].astype(np.float32)
        for length in reversed(self.volume_shape):
            blocks = np.arange(length) // self.block_size
            pooling = np.eye(blocks[-1] + 1)[blocks] / np.bincount(blocks)
            x = (x @ pooling.astype(np.float32)).transpose(0, 3, 1, 2)
        return x.reshape(x.shape[0], self.feature_dim)

    def open_cache(self, input_spec: InputSpec) -> cache.DiskCache:
        return cache.DiskCache("voxels", input_spec, self.decode_size, self.block_size)

    def featurize(self, inputs: Inputs) -> cache.CachedArray:
        def pool_rows(indices: np.ndarray) -> Iterator[np.ndarray]:
            volumes = inputs.iterate_decoded(self.decode_size, indices)
            return encode_rows(self, volumes, len(indices), _VOLUME_CHUNK_SIZE)

        disk_cache, shape = self.open_cache(inputs.input_spec), (self.feature_dim,)
        return cache.CachedArray(disk_cache, inputs.digests, shape, self.output_dtype, pool_rows)

"""The featurizer that runs a frozen backbone and summarizes the outputs of its blocks."""

import contextlib
import dataclasses
import functools
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rankmatch_jax.data.decoding.input_spec import InputSpec, Size
from rankmatch_jax.data.samples import Inputs
from rankmatch_jax.models import local_sharding
from rankmatch_jax.models.base import Featurizer, serializable
from rankmatch_jax.models.batching import encode_rows
from rankmatch_jax.networks import layers
from rankmatch_jax.networks.head import unflatten_variables
from rankmatch_jax.networks.pretrained import hub
from rankmatch_jax.networks.registry import Backbone, infer_shapes
from rankmatch_jax.networks.resnet import ResNet
from rankmatch_jax.networks.vit import ViT
from rankmatch_jax.utils import cache, files
from rankmatch_jax.utils.arrays import is_traced
from rankmatch_jax.utils.errors import UserError


class FeatureSlice(NamedTuple):
    """A contiguous range of an encoder's output columns.

    Attributes:
      statistic: "pooled" for the backbone's output, or the "mean", "std" or "grid" of a block;
        "voxels" for `CoarseVoxels`.
      block: The 1-based index of the block; 0 for "pooled".
      columns: The range.
      grid_size: The columns hold `grid_size ** 2` cells in row-major order.
    """

    statistic: str
    block: int
    columns: slice
    grid_size: int

    def shift_columns(self, offset: int) -> "FeatureSlice":
        """Returns this slice with `offset` added to its columns."""
        return self._replace(columns=slice(self.columns.start + offset, self.columns.stop + offset))

    def get_center_columns(self, radius: float) -> np.ndarray:
        """Returns the columns of the cells within `radius` of the center; none if that is all."""
        mask = np.abs(np.arange(self.grid_size) - (self.grid_size - 1) / 2) <= radius
        cells = np.r_[self.columns].reshape(self.grid_size, self.grid_size, -1)
        return np.empty(0, int) if mask.all() else cells[np.ix_(mask, mask)].ravel()


def get_feature_slices(featurizer: Featurizer) -> list[FeatureSlice]:
    """Returns the slices of the output of a featurizer of images or volumes; none for vectors."""
    return getattr(featurizer, "feature_slices", [])


def _infer_patch_grid(
    network: ResNet | ViT, spatial_shape: tuple[int, ...], patch_count: int
) -> tuple[int, int]:
    """Returns the rows and columns of a block's output. A volume's patches count as a square."""
    if len(spatial_shape) == 3:
        return round(patch_count**0.5), round(patch_count**0.5)
    height, width = spatial_shape
    if isinstance(network, ViT):
        return height // network.patch_size, width // network.patch_size
    while height * width > patch_count:
        height, width = math.ceil(height / 2), math.ceil(width / 2)
    return height, width


@dataclasses.dataclass(frozen=True)
class FeatureLayout:
    """The statistics of standardized patch features that follow a backbone's pooled output.

    Attributes:
      mean_blocks: The 1-based indices of the blocks whose mean over patches is output.
      std_blocks: Likewise for the standard deviation over patches.
      grid_blocks: Likewise for the patches average-pooled to a grid.
      grid_size: The number of cells along each side of a grid.
      grid_channel_count: Adjacent channels of a grid are averaged to about this many; 0 keeps all.
    """

    mean_blocks: tuple[int, ...] = ()
    std_blocks: tuple[int, ...] = ()
    grid_blocks: tuple[int, ...] = ()
    grid_size: int = 7
    grid_channel_count: int = 0

    def _pool_grid(self, patches: Array, network: ResNet | ViT, images: Array) -> Array:
        """Maps `[batch, patches, channels]` to `[batch, cells * grid channels]`."""
        _, patch_count, channel_count = patches.shape
        row_pooling, column_pooling = (
            np.eye(size).repeat(self.grid_size, axis=0).reshape(-1, size, size).mean(1)
            for size in _infer_patch_grid(network, images.shape[1:-1], patch_count)
        )
        grid = np.kron(row_pooling, column_pooling).astype(np.float32) @ patches
        max_group_size = max(channel_count // (self.grid_channel_count or channel_count), 1)
        group_size = max(n for n in range(1, max_group_size + 1) if channel_count % n == 0)
        return grid.reshape(grid.shape[0], -1, group_size).mean(-1)

    def extract_features(self, network: ResNet | ViT, variables: Any, images: Array) -> list[Array]:
        """Runs a backbone and computes the statistics.

        Args:
          network: The backbone.
          variables: Its Flax variables.
          images: `[batch, *spatial, channels]`, from 0 to 255.

        Returns:
          One `[batch, columns]` array per entry of `list_slice_names`.
        """
        outputs: Any = network.apply(variables, images.astype(jnp.float32), method="encode")
        pooled, block_outputs = outputs
        patches = {
            block: jax.nn.standardize(block_outputs[block - 1].astype(jnp.float32))
            for block in {*self.mean_blocks, *self.std_blocks, *self.grid_blocks}
        }
        return [
            pooled,
            *(patches[block].mean(1) for block in self.mean_blocks),
            *(patches[block].std(1) for block in self.std_blocks),
            *(self._pool_grid(patches[block], network, images) for block in self.grid_blocks),
        ]

    def list_slice_names(self) -> list[tuple[str, int]]:
        """Returns the statistic and the block of each feature slice, in output order."""
        blocks = {"mean": self.mean_blocks, "std": self.std_blocks, "grid": self.grid_blocks}
        return [("pooled", 0), *((name, block) for name in blocks for block in blocks[name])]


def _encode_images(
    network: ResNet | ViT, layout: FeatureLayout, dtype: type, variables: Any, images: Array
) -> Array:
    features = layout.extract_features(network, variables, images)
    return jnp.concatenate(features, axis=1).astype(dtype)


@serializable
class SharedWeights:
    """Arrays in a safetensors file that several runs can share. `name` is a content hash."""

    name: str
    file: Path

    @functools.cached_property
    def arrays(self) -> Mapping[str, np.ndarray]:
        return files.read_arrays(self.file)


def _cache_shapes(trace: Callable[[], Any], *description: object) -> Any:
    """Returns the JSON value `trace()` through the disk cache, since tracing takes a second."""
    disk_cache, key = cache.DiskCache("shapes", jax.__version__), cache.hash_values(description)
    if (content := disk_cache.get(key)) is not None:
        return json.loads(bytes(content))
    shapes = trace()
    if cache.get_cache_directory().exists():  # Prediction alone creates no cache.
        disk_cache.put(key, json.dumps(shapes).encode())
    return shapes


def load_converted_weights(
    backbone: Backbone, input_shape: tuple[int, ...], use_float16: bool
) -> SharedWeights:
    """Loads a backbone's pretrained weights as Flax variables, through the disk cache.

    Args:
      backbone: A backbone that has pretrained weights.
      input_shape: The shape of one input, which determines that of position embeddings.
      use_float16: Whether to store arrays of two or more dimensions in float16.
    """
    assert backbone.weights is not None
    arguments = backbone.module, input_shape
    shapes = _cache_shapes(lambda: str(infer_shapes(*arguments)[1]), *arguments)
    name = cache.hash_values([hub.get_weights_version(backbone.weights), shapes, use_float16])
    if input_shape[0] != input_shape[1]:  # `shapes` has only the number of position embeddings.
        name = cache.hash_values([name, input_shape])
    directory = cache.get_cache_directory() / "entries" / "weights"
    weights = SharedWeights(name=name, file=directory / f"{name}.safetensors")
    try:
        _ = weights.arrays
    except (files.CorruptFileError, OSError):
        arrays = {
            path: np.asarray(x, np.float16 if use_float16 and x.ndim > 1 else None, order="C")
            for path, x in backbone.load_pretrained_variables(input_shape).items()
        }
        vars(weights)["arrays"] = arrays  # Sets the cached property, in case the write fails.
        try:
            files.write_arrays(weights.file, arrays)
        except UserError as error:
            cache.warn_unwritable(error)
        cache.mark_cache_dirty()
    with contextlib.suppress(OSError):
        os.utime(weights.file)  # Marks the entry as recently used.
    return weights


@serializable
class Encoder(Featurizer):
    """Maps each image or volume to a flat feature vector with a frozen backbone.

    Attributes:
      network: The backbone's module.
      layout: The statistics that are output.
      decode_size: The size at which inputs are decoded.
      input_shape: The shape of one decoded input.
      weights: The backbone's variables.
      use_float16: Whether features are returned and cached in float16 instead of float32.
    """

    network: ResNet | ViT
    layout: FeatureLayout
    decode_size: Size
    input_shape: tuple[int, ...]
    weights: SharedWeights
    use_float16: bool = True

    def _infer_slice_widths(self) -> list[int]:
        outputs = jax.eval_shape(
            functools.partial(self.layout.extract_features, self.network),
            infer_shapes(self.network, self.input_shape)[1],
            jax.ShapeDtypeStruct((1, *self.input_shape), np.uint8),
        )
        return [output.shape[1] for output in outputs]

    @functools.cached_property
    def feature_slices(self) -> list[FeatureSlice]:
        """The slices of the output, the pooled output first."""
        widths = _cache_shapes(
            self._infer_slice_widths, self.network, self.input_shape, self.layout
        )
        slices, start = [], 0
        for (statistic, block), width in zip(self.layout.list_slice_names(), widths, strict=True):
            grid_size = self.layout.grid_size if statistic == "grid" else 1
            columns = slice(start, start + width)
            slices.append(FeatureSlice(statistic, block, columns=columns, grid_size=grid_size))
            start = columns.stop
        return slices

    @property
    def feature_dim(self) -> int:
        return self.feature_slices[-1].columns.stop

    @property
    def output_dtype(self) -> type:
        return np.float16 if self.use_float16 else np.float32

    def _cast_variables(self, dtype: Any) -> Any:
        """Returns the variables with the layers' kernels in `dtype` and all others in float32."""
        arrays = self.weights.arrays
        kernels = {path for path in arrays if path.rpartition("/")[2] == "kernel"}
        return unflatten_variables(
            {k: x.astype(dtype if k in kernels else np.float32) for k, x in arrays.items()}
        )

    @functools.cached_property
    def _device_variables(self) -> Any:
        return local_sharding.replicate_locally(
            self._cast_variables(layers.get_compute_dtype(self.network.precision))
        )

    def __call__(self, x: Any) -> Any:
        if is_traced(x):
            variables = self._cast_variables(np.float32)
            return _encode_images(self.network, self.layout, np.float32, variables, x)
        arguments = self.network, self.layout, self.output_dtype
        return local_sharding.apply_in_batches(_encode_images, arguments, self._device_variables, x)

    def get_batch_size(self, input_spec: InputSpec) -> int:
        return local_sharding.get_batch_size(math.prod(self.input_shape))

    def open_cache(self, *input_description: object) -> cache.DiskCache:  # type: ignore[override]
        """Returns the namespace of the features of inputs that are decoded as described."""
        compute_dtype = layers.get_compute_dtype(self.network.precision)
        key = [self.weights.name, self.network, self.layout, self.input_shape, compute_dtype]
        suffix = [] if self.use_float16 else ["float32"]
        return cache.DiskCache("features", *key, *input_description, *suffix)

    def featurize(self, inputs: Inputs) -> cache.CachedArray:
        def compute_rows(indices: np.ndarray) -> Iterator[np.ndarray]:
            rows = inputs.iterate_decoded(self.decode_size, indices)
            return encode_rows(self, rows, len(indices), self.get_batch_size(inputs.input_spec))

        disk_cache, shape = self.open_cache(inputs.input_spec), (self.feature_dim,)
        return cache.CachedArray(disk_cache, inputs.digests, shape, self.output_dtype, compute_rows)


def find_encoder(featurizer: Featurizer) -> Encoder | None:
    """Returns the `Encoder` that `featurizer` is or wraps in its field `featurizer`, if any."""
    while not isinstance(featurizer, Encoder) and hasattr(featurizer, "featurizer"):
        featurizer = featurizer.featurizer
    return featurizer if isinstance(featurizer, Encoder) else None

"""Input specs: how one input of a sample becomes an array, in training and in prediction."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
from PIL import Image

from rankmatch_jax.data.decoding import bit_depths, images, volumes
from rankmatch_jax.data.decoding.file_stats import (
    FILE_STATS_DTYPE,
    THUMBNAIL_SIZE,
    VOLUME_THUMBNAIL_SHAPE,
    SampleType,
    fit_window,
    infer_window,
    round_range_outward,
)
from rankmatch_jax.data.decoding.raw_image import FLOAT_DEPTH, RawImage, Window
from rankmatch_jax.data.decoding.sources import ImageSource, Modality

CURRENT_VERSION = 2
METADATA_INPUT = "metadata"

Size = int | tuple[int, int]  # The side of a square, or the height and the width.


def get_height_and_width(size: Size) -> tuple[int, int]:
    """Returns `size` as a pair."""
    return (size[0], size[1]) if isinstance(size, tuple | list) else (size, size)


def convert_lists_to_tuples(value: Any) -> Any:
    """Returns parsed JSON with every list replaced by a tuple, at any depth."""
    if isinstance(value, dict):
        return {name: convert_lists_to_tuples(item) for name, item in value.items()}
    return tuple(map(convert_lists_to_tuples, value)) if isinstance(value, list | tuple) else value


@dataclasses.dataclass(frozen=True, kw_only=True)
class InputSpec(abc.ABC):
    """All that determines one input's array. A run stores it as `dataclasses.asdict` gives it.

    Attributes:
      modality: the name of the subclass in JSON, messages and lookup tables.
      version: of the decoders. Version 1 ignores DICOM's display attributes and reads TIFF
        through Pillow.
      is_spatial: whether the input is an image or a volume, as opposed to a feature vector.
      dtype: of the decoded array.
      decode_chunk_size: the number of inputs in one job of a decoding thread.
      predict_chunk_size: the minimum number of inputs in one batch of prediction.
    """

    modality: Modality = dataclasses.field(init=False)
    version: int = CURRENT_VERSION

    is_spatial: ClassVar[bool]
    dtype: ClassVar[type[np.generic]]
    decode_chunk_size: ClassVar[int] = 16
    predict_chunk_size: ClassVar[int]

    @staticmethod
    def from_json(content: Mapping[str, Any]) -> InputSpec:
        """Restores a spec from its stored fields."""
        fields = convert_lists_to_tuples(dict(content))
        modality = fields.pop("modality")
        if "specs" in fields:
            specs = tuple((name, InputSpec.from_json(part)) for name, part in fields.pop("specs"))
            return MultiInputSpec(specs=specs, **fields)
        return INPUT_SPECS[modality](**fields)

    @property
    def is_volume(self) -> bool:
        """Whether the spatial inputs are volumes."""
        return any(isinstance(part, VolumeSpec) for part in self.parts.values())

    @property
    def is_image(self) -> bool:
        """Whether the spatial inputs are 2D images."""
        return self.is_spatial and not self.is_volume

    @property
    def parts(self) -> dict[str, InputSpec]:
        """The spec of each named input, in order. A single input has the name ""."""
        return {"": self}

    @property
    def spatial_parts(self) -> dict[str, SpatialSpec]:
        """The `parts` that are images or volumes."""
        return {name: part for name, part in self.parts.items() if isinstance(part, SpatialSpec)}

    def map_parts(self, function: Callable[[str, InputSpec], InputSpec]) -> InputSpec:
        """Returns the spec whose parts are `function(name, part)`."""
        return function("", self)

    def replace_resize(self, resize: images.ResizeMode) -> InputSpec:
        """Returns the spec with `resize` set in each part that is an `ImageSpec`."""
        return self.map_parts(
            lambda _, part: (
                dataclasses.replace(part, resize=resize) if isinstance(part, ImageSpec) else part
            )
        )

    @abc.abstractmethod
    def get_shape(self, size: Size) -> tuple[int, ...]:
        """Returns the shape of one decoded input. A volume's longest axis is the longest side."""

    @abc.abstractmethod
    def decode(self, source: ImageSource | None, size: Size) -> np.ndarray:
        """Returns `source` as an array of type `dtype` and shape `get_shape(size)`.

        An absent image or volume, whose `source` is None, is all zeros.
        """


@dataclasses.dataclass(frozen=True, kw_only=True)
class VectorSpec(InputSpec):
    """A feature vector of length `feature_dim`, which is 0 until the spec is fitted."""

    modality: Modality = dataclasses.field(default="vector", init=False)
    feature_dim: int = 0

    is_spatial = False
    dtype = np.float32
    predict_chunk_size = 2048

    def get_shape(self, size: Size) -> tuple[int, ...]:
        return (self.feature_dim,)

    def decode(self, source: ImageSource | None, size: Size) -> np.ndarray:
        return np.asarray(source, self.dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpatialSpec(InputSpec):
    """An input that is decoded to uint8 pixels or voxels.

    Attributes:
      window: the values that become black and white, if `data.window` sets them.
      float_window: the same for floating-point samples, as fitted to the training files.
    """

    window: Window | None = None
    float_window: Window | None = None

    is_spatial = True
    dtype = np.uint8

    @abc.abstractmethod
    def override_window(self, window: Window | None) -> Self:
        """Returns a spec with one window for all files: `window`, or a fitted one for None."""

    @abc.abstractmethod
    def inspect_file(self, source: ImageSource) -> tuple[np.ndarray, np.ndarray]:
        """Returns a `FILE_STATS_DTYPE` scalar and a uint8 grayscale thumbnail of `source`."""

    @abc.abstractmethod
    def fit(self, stats: np.ndarray) -> Self:
        """Returns this spec with its unset fields fitted to `[files]` of `FILE_STATS_DTYPE`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageSpec(SpatialSpec):
    """An RGB image.

    Attributes:
      integer_window: the values that become black and white in images of more than 8 bits.
      depth_windows: a window per bit depth; overrides `integer_window` and `float_window`.
      raw_values: whether to ignore DICOM's VOI attributes and differences in bit depth.
      allow_truncated: whether to accept truncated JPEG files.
      resize: how an image is fitted to a size with another aspect ratio.
    """

    modality: Modality = dataclasses.field(default="image", init=False)
    integer_window: Window | None = None
    depth_windows: tuple[bit_depths.DepthWindow, ...] = ()
    raw_values: bool = False
    allow_truncated: bool = False
    resize: images.ResizeMode = "stretch"

    predict_chunk_size = 64

    def __str__(self) -> str:
        """Returns the spec as part of a cache key, which omits the default `resize`."""
        return repr(self).replace(", resize='stretch'", "")

    def get_shape(self, size: Size) -> tuple[int, ...]:
        return *get_height_and_width(size), 3

    def override_window(self, window: Window | None) -> Self:
        return dataclasses.replace(self, window=window, raw_values=True)

    def _open_image(self, source: ImageSource, size: int) -> images.OpenedImage:
        if self.version == 1:
            return images.open_version_1(source, size, self.allow_truncated)
        use_voi = not self.raw_values
        return images.open_image(source, size, self.allow_truncated, self.window, use_voi)

    def _select_window(self, raw: RawImage) -> Window:
        if self.depth_windows:
            magnitude = bit_depths.get_magnitude(images.compute_value_range(raw.values))
            window = bit_depths.select_window(self.depth_windows, raw.bit_depth, magnitude)
        else:
            window = self.float_window if raw.bit_depth == FLOAT_DEPTH else self.integer_window
            window = self.window or window or self.float_window or self.integer_window
        return window or infer_window(raw.values)

    def decode(self, source: ImageSource | None, size: Size) -> np.ndarray:
        height, width, _ = shape = self.get_shape(size)
        if source is None:
            return np.zeros(shape, self.dtype)
        try:
            image = self._open_image(source, max(height, width))
        except Exception:
            if self.version != 1:
                raise
            # A file that version 1 cannot read has no earlier pixels to reproduce.
            image = images.open_image(
                source, max(height, width), self.allow_truncated, use_voi=False
            )
        if isinstance(image, RawImage):
            image = images.apply_window(image, self._select_window(image))
        return np.asarray(images.resize_image(image, height, width, self.resize))

    def inspect_file(self, source: ImageSource) -> tuple[np.ndarray, np.ndarray]:
        image = self._open_image(source, 4 * THUMBNAIL_SIZE)
        stats = np.zeros((), FILE_STATS_DTYPE)
        stats["extent"][:2] = images.get_stored_size(image)
        if isinstance(image, RawImage):
            is_float = image.bit_depth == FLOAT_DEPTH
            stats["sample_type"] = SampleType.FLOAT if is_float else SampleType.INTEGER
            stats["bit_depth"] = image.bit_depth
            stats["value_range"] = window = images.compute_value_range(image.values)
            image = images.apply_window(image, window)
        stats["aspect_ratio"] = image.width / image.height
        thumbnail = image.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR)
        stats["mean_color"] = thumbnail.reduce(THUMBNAIL_SIZE).getpixel((0, 0))
        return stats, np.asarray(thumbnail.convert("L"))

    def fit(self, stats: np.ndarray) -> Self:
        fields: dict[str, Any] = {"depth_windows": ()}
        sample_types = {"integer_window": SampleType.INTEGER, "float_window": SampleType.FLOAT}
        for name, sample_type in sample_types.items():
            selected = stats[stats["sample_type"] == sample_type]
            if not len(selected) or getattr(self, name):
                continue
            fields[name] = self.window or fit_window(selected["value_range"])
            if self.version > 1 and not self.raw_values:
                fields["depth_windows"] += bit_depths.fit_depth_windows(
                    selected["bit_depth"], selected["value_range"].astype(float), fit_window
                )
        bit_depths.warn_if_depths_inferred(fields["depth_windows"])
        return dataclasses.replace(self, **fields)


@dataclasses.dataclass(frozen=True, kw_only=True)
class VolumeSpec(SpatialSpec):
    """A single-channel 3D scan, resampled to a field of view around its center.

    Attributes:
      field_of_view_mm: the extent along the right, anterior and superior axes; empty until fitted.
      normalize_per_scan: whether each scan is scaled by its own intensities, as suits MRI.
    """

    modality: Modality = dataclasses.field(default="volume", init=False)
    field_of_view_mm: tuple[float, ...] = ()
    normalize_per_scan: bool = False

    decode_chunk_size = 1
    predict_chunk_size = 4

    def get_shape(self, size: Size) -> tuple[int, ...]:
        longest, side = max(self.field_of_view_mm), max(get_height_and_width(size))
        return *(max(round(side * extent / longest), 1) for extent in self.field_of_view_mm), 1

    def override_window(self, window: Window | None) -> Self:
        return dataclasses.replace(self, window=window, normalize_per_scan=False)

    def decode(self, source: ImageSource | None, size: Size) -> np.ndarray:
        if source is None:
            return np.zeros(self.get_shape(size), self.dtype)
        voxels, affine = volumes.open_volume(source)
        if voxels.dtype != np.uint8 and self.normalize_per_scan:
            if not (voxels > 0).any():
                raise ValueError("it has no positive voxel")
            voxels = np.nan_to_num(voxels) * (255 / np.percentile(voxels[voxels > 0], 99.5))
        elif voxels.dtype != np.uint8:
            window = self.window or self.float_window or infer_window(voxels)
            voxels = images.convert_to_uint8(voxels, window)
        spacing = np.full(3, max(self.field_of_view_mm) / max(get_height_and_width(size)))
        return volumes.resample_volume(voxels, affine, self.get_shape(size)[:3], spacing)[..., None]

    def inspect_file(self, source: ImageSource) -> tuple[np.ndarray, np.ndarray]:
        voxels, affine = volumes.open_volume(source)
        stats = np.zeros((), FILE_STATS_DTYPE)
        stats["extent"] = volumes.compute_extent(voxels, affine)
        stats["sample_type"] = SampleType.UINT8 if voxels.dtype == np.uint8 else SampleType.FLOAT
        stats["value_range"] = window = images.compute_value_range(voxels)
        voxels = images.convert_to_uint8(voxels, window)
        spacing = stats["extent"] / VOLUME_THUMBNAIL_SHAPE
        return stats, volumes.resample_volume(voxels, affine, VOLUME_THUMBNAIL_SHAPE, spacing)

    def fit(self, stats: np.ndarray) -> Self:
        value_ranges = stats["value_range"][stats["sample_type"] == SampleType.FLOAT]
        window = self.float_window
        if len(value_ranges) and not window:
            window = self.window or fit_window(value_ranges)
        extents = np.quantile(stats["extent"], 0.95, axis=0, method="higher")
        field_of_view = self.field_of_view_mm or [round_range_outward(0, e)[1] for e in extents]
        return dataclasses.replace(self, float_window=window, field_of_view_mm=tuple(field_of_view))


@dataclasses.dataclass(frozen=True, kw_only=True)
class MultiInputSpec(InputSpec):
    """Named inputs. A row's raw value is a tuple with one source, or None, for each of them.

    Attributes:
      specs: the name and spec of each image or volume, and then of at most one vector, whose name
        is `METADATA_INPUT`. The first one determines `modality`.
    """

    specs: tuple[tuple[str, InputSpec], ...]

    is_spatial = True
    dtype = np.uint8

    def __post_init__(self) -> None:
        for name in ("modality", "decode_chunk_size", "predict_chunk_size"):
            object.__setattr__(self, name, getattr(self.specs[0][1], name))

    @property
    def parts(self) -> dict[str, InputSpec]:
        return dict(self.specs)

    def map_parts(self, function: Callable[[str, InputSpec], InputSpec]) -> InputSpec:
        specs = tuple((name, function(name, part)) for name, part in self.specs)
        return dataclasses.replace(self, specs=specs)

    def get_shape(self, size: Size) -> tuple[int, ...]:
        raise TypeError(f"Each of the inputs {list(self.parts)} has its own shape; use `parts`.")

    def decode(self, source: ImageSource | None, size: Size) -> np.ndarray:
        raise TypeError(f"Each of the inputs {list(self.parts)} is decoded by one of `parts`.")


def get_part_values(values: Any, input_spec: InputSpec, name: str) -> Any:
    """Returns the sources, or the `[rows, feature_dim]` vectors, of the input `name`.

    Args:
      values: One value per row; a tuple of parts if `input_spec` has several inputs.
      input_spec: The spec of `values`.
      name: A key of `input_spec.parts`.
    """
    if not isinstance(input_spec, MultiInputSpec):
        return values
    part, index = input_spec.parts[name], list(input_spec.parts).index(name)
    column = [row[index] for row in values]
    if part.is_spatial:
        return column
    return np.array(column, np.float64).reshape(len(column), *part.get_shape(0))


INPUT_SPECS: dict[str, type[InputSpec]] = {
    "image": ImageSpec,
    "volume": VolumeSpec,
    "vector": VectorSpec,
}

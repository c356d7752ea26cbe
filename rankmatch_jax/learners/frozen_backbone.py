"""A pretrained backbone that learners use as a frozen encoder of images or volumes."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rankmatch_jax.data.decoding.input_spec import ImageSpec, InputSpec, Size, get_height_and_width
from rankmatch_jax.data.samples import Inputs, Samples
from rankmatch_jax.models.base import Featurizer
from rankmatch_jax.models.batching import iterate_chunks
from rankmatch_jax.models.encoder import (
    Encoder,
    FeatureLayout,
    SharedWeights,
    load_converted_weights,
)
from rankmatch_jax.models.featurizers import VectorScaler, fit_vector_scaler
from rankmatch_jax.models.named_input import NamedInput
from rankmatch_jax.models.volumes import VOLUME_DECODE_SIZE, CoarseVoxels, VolumeSlices
from rankmatch_jax.networks.pretrained import hub
from rankmatch_jax.networks.pretrained.weights import read_tensors
from rankmatch_jax.networks.registry import Backbone
from rankmatch_jax.networks.resnet import ResNet
from rankmatch_jax.networks.vit import ViT
from rankmatch_jax.utils import cache
from rankmatch_jax.utils.errors import UserError

MAX_GRID_SIZE, GRID_CHANNEL_COUNT = 7, 128
RESNET_STRIDE = 32


@dataclasses.dataclass(frozen=True)
class FrozenBackbone:
    """The settings from which an `Encoder` is built.

    Attributes:
      backbone: A ResNet or ViT with pretrained weights.
      image_size: The size of the backbone's input: an image, a volume or a volume's slice.
      weights: A run's copy of the weights, which replaces the backbone's pretrained files.
    """

    backbone: Backbone
    image_size: Size
    weights: SharedWeights | None = None

    def __post_init__(self) -> None:
        if self.backbone.weights is None or not isinstance(self.backbone.module, ResNet | ViT):
            raise UserError(
                "Frozen features need pretrained weights of a ResNet or ViT, but the backbone"
                f" '{self.backbone.name}' has none. Check model.backbone and model.weights, or"
                " model.teacher and model.teacher_weights."
            )

    @functools.cached_property
    def is_3d(self) -> bool:
        """Whether the weights are those of a 3D ResNet, which reads volumes instead of slices."""
        if not isinstance(self.backbone.module, ResNet):
            return False
        source = str(self.backbone.weights)
        arrays = self.weights.arrays if self.weights else read_tensors(source, lambda _: True)
        return any(array.ndim == 5 for array in arrays.values())

    def get_featurizers(self, input_spec: InputSpec) -> list[Encoder | VolumeSlices]:
        """Returns the encoder of one input or, for 2D weights on volumes, one for each axis."""
        if not input_spec.is_volume or self.is_3d:
            return [self.get_encoder(input_spec)]
        encoder = self.get_encoder(ImageSpec())
        return [
            VolumeSlices(featurizer=encoder, axis=axis, decode_size=VOLUME_DECODE_SIZE)
            for axis in range(3)
        ]

    def get_encoder(self, input_spec: InputSpec) -> Encoder:
        """Returns the encoder. Equal settings share one object, which loads its weights once."""
        source = str(self.backbone.weights)
        version = self.weights.name if self.weights else hub.get_weights_version(source)
        input_shape = input_spec.get_shape(self.image_size)
        return _build_encoder(self, input_shape, (cache.get_cache_directory(), version))


@functools.lru_cache(maxsize=2)
def _build_encoder(
    frozen: FrozenBackbone, input_shape: tuple[int, ...], _cache_key: tuple[Path, str]
) -> Encoder:
    """Builds an encoder that reads six evenly spaced blocks, and grids from the last four."""
    network = frozen.backbone.module
    assert isinstance(network, ResNet | ViT)
    depths = [max(round(network.depth * step / 6), 1) for step in range(1, 7)]
    blocks = tuple(sorted(set(depths)))
    short_side = min(get_height_and_width(frozen.image_size))
    if isinstance(network, ViT):
        patch_grid_size = short_side // network.patch_size
    else:
        patch_grid_size = math.ceil(short_side / RESNET_STRIDE)
    layout = FeatureLayout(
        mean_blocks=blocks,
        std_blocks=blocks,
        grid_blocks=tuple(sorted(set(depths[2:]))),
        grid_size=min(patch_grid_size, MAX_GRID_SIZE),
        grid_channel_count=GRID_CHANNEL_COUNT,
    )
    use_float16 = network.precision != "float32"
    return Encoder(
        network=network,
        layout=layout,
        decode_size=frozen.image_size,
        input_shape=input_shape,
        weights=frozen.weights or load_converted_weights(frozen.backbone, input_shape, use_float16),
        use_float16=use_float16,
    )


def build_spatial_featurizers(
    backbones: Sequence[FrozenBackbone], input_spec: InputSpec
) -> list[Featurizer]:
    """Returns the featurizers of one image or volume, with those of one slice adjacent."""
    featurizers = [f for backbone in backbones for f in backbone.get_featurizers(input_spec)]
    if not any(isinstance(featurizer, VolumeSlices) for featurizer in featurizers):
        return [*featurizers]
    shape = input_spec.get_shape(VOLUME_DECODE_SIZE)[:3]
    voxels = CoarseVoxels(decode_size=VOLUME_DECODE_SIZE, volume_shape=shape)
    return [*sorted(featurizers, key=lambda f: getattr(f, "axis", -1)), voxels]


def fit_featurizers(backbones: Sequence[FrozenBackbone], inputs: Inputs) -> tuple[Featurizer, ...]:
    """Builds the featurizers of every input of a sample, in the order of `InputSpec.parts`.

    Args:
      backbones: Each is applied to each image or volume.
      inputs: The rows to which scaling and imputation are fitted.
    """
    featurizers: list[Featurizer] = []
    for name, spec in inputs.input_spec.parts.items():
        if not spec.is_spatial:
            scaler = fit_vector_scaler(inputs.get_part(name).values)
            featurizers.append(NamedInput(featurizer=scaler, input_name=name) if name else scaler)
            continue
        featurizers += [
            NamedInput(featurizer=f, input_name=name).fit_imputation(inputs) if name else f
            for f in build_spatial_featurizers(backbones, spec)
        ]
    return tuple(featurizers)


def extract_pooled_features(
    encoder: FrozenBackbone | None, samples: Samples, standardize: bool = True
) -> tuple[Encoder | VectorScaler, np.ndarray]:
    """Computes one feature vector per sample: an encoder's pooled output, or the input vector.

    Args:
      encoder: The backbone for images or volumes; None for vectors.
      samples: The samples to featurize.
      standardize: Whether to standardize input vectors. They are always imputed and clipped.

    Returns:
      The featurizer that a model needs for new inputs, and `[rows, feature_dim]` float64 features.
    """
    inputs = samples.inputs
    if encoder is None:
        scaler = fit_vector_scaler(inputs.values, standardize)
        return scaler, scaler.featurize(inputs).astype(float)
    if (names := list(inputs.input_spec.parts)) != [""]:
        raise UserError(
            f"This method reads one input for each sample, but the samples have {names}, from"
            " data.image_column and data.feature_columns. Set one image column and no feature"
            " columns, or use recipe=quick without method, whose probe reads them all."
        )
    if inputs.input_spec.is_volume and not encoder.is_3d:
        raise UserError(
            "This method needs the weights of a 3D ResNet for volumes, but those of"
            f" '{encoder.backbone.name}' are 2D. Set model.weights, or use recipe=quick without"
            " method, whose probe reads slices."
        )
    featurizer = encoder.get_encoder(inputs.input_spec)
    features, columns = featurizer.featurize(inputs), featurizer.feature_slices[0].columns
    chunks = [features[chunk][:, columns].astype(float) for chunk in iterate_chunks(len(inputs))]
    return featurizer, np.concatenate(chunks)

"""The registry of backbones, and their lookup by name, Hugging Face id or directory."""

import dataclasses
import functools
import os
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from rankmatch_jax.networks import layers
from rankmatch_jax.networks.pretrained import architectures, hub
from rankmatch_jax.networks.pretrained.weights import load_pretrained_weights
from rankmatch_jax.networks.resnet import ResNet
from rankmatch_jax.networks.small import CNN, MLP
from rankmatch_jax.networks.vit import TransformerConfig, ViT
from rankmatch_jax.networks.wide_resnet import WideResNet
from rankmatch_jax.utils.errors import UserError, make_unknown_name_error

MAX_IMAGE_SIZE = 1024
SUPPORTED_MODALITIES = {
    ResNet: ("image", "volume"),
    WideResNet: ("image",),
    ViT: ("image",),
    CNN: ("image", "volume"),
    MLP: ("vector",),
}

Variables = dict[str, Any]  # Arrays by path, such as "backbone/params/layer0/kernel".


@functools.cache
def infer_shapes(module: nn.Module, input_shape: tuple[int, ...]) -> tuple[Any, Any]:
    """Returns the `ShapeDtypeStruct`s of the features and variables of `module` for one input."""
    initialize = functools.partial(module.init_with_output, train=False)
    return jax.eval_shape(lambda: initialize(jax.random.key(0), jnp.zeros((1, *input_shape))))


@dataclasses.dataclass(frozen=True)
class Backbone:
    """A feature extractor and the source of its pretrained weights.

    Attributes:
      name: The name by which the user selected it.
      module: Maps `[batch, ...]` inputs to `[batch, feature_dim]` features.
      weights: A local path or a Hugging Face `id@commit`; None for random initialization.
      image_size: The input size in pixels that the pretrained weights expect.
    """

    name: str
    module: nn.Module
    weights: str | None = None
    image_size: int = 224

    @property
    def patch_size(self) -> int:
        """The side of a ViT's patch in pixels; 1 for other modules."""
        return self.module.patch_size if isinstance(self.module, ViT) else 1

    def has_field(self, name: str) -> bool:
        """Returns whether `module` is a built-in architecture with the field `name`."""
        return isinstance(self.module, tuple(SUPPORTED_MODALITIES)) and hasattr(self.module, name)

    def replace_fields(self, **fields: Any) -> "Backbone":
        """Returns a copy whose module has `fields`, ignoring those that fail `has_field`."""
        updates = {name: value for name, value in fields.items() if self.has_field(name)}
        return dataclasses.replace(self, module=self.module.clone(**updates)) if updates else self

    def load_pretrained_variables(self, input_shape: tuple[int, ...]) -> Variables:
        """Loads `weights`, with position embeddings resized for `input_shape`."""
        assert self.weights is not None
        grid_shape = tuple(side // self.patch_size for side in input_shape[:2])
        template = infer_shapes(self.module, input_shape)[1]
        return load_pretrained_weights(self.weights, template, grid_shape)

    def supports_modality(self, modality: str) -> bool:
        """Returns whether `module` accepts `modality`. A user-provided module accepts any."""
        return modality in SUPPORTED_MODALITIES.get(type(self.module), (modality,))

    def validate_input(self, modality: str, image_size: int) -> None:
        """Raises `UserError` if `module` does not support `modality` or `image_size`."""
        if not self.supports_modality(modality):
            names = [name for name, other in BACKBONES.items() if other.supports_modality(modality)]
            raise UserError(
                f"The backbone '{self.name}' does not read {modality}s."
                f" Expected one of: {', '.join(names)}."
            )
        if image_size > MAX_IMAGE_SIZE:
            raise UserError(f"model.image_size is {image_size}. Expected at most {MAX_IMAGE_SIZE}.")
        if image_size % self.patch_size and image_size != self.image_size:
            raise UserError(
                f"model.image_size is {image_size}. Expected a multiple of {self.patch_size},"
                f" the patch size of '{self.name}'."
            )


def _make_dinov2(hidden_dim: int) -> ViT:
    config = TransformerConfig(
        hidden_dim, depth=12, head_count=hidden_dim // 64, mlp_dim=4 * hidden_dim, layer_scale=True
    )
    mean, std = layers.IMAGENET_MEAN, layers.IMAGENET_STD
    return ViT(config, patch_size=14, class_token=True, mean=mean, std=std)


_SIGLIP_BASE = ViT(
    TransformerConfig(768, depth=12, head_count=12, mlp_dim=3072, activation="gelu_tanh"),
    patch_size=16,
)
_SIGLIP_LARGE = ViT(
    TransformerConfig(1024, depth=24, head_count=16, mlp_dim=4096, activation="gelu_tanh"),
    patch_size=16,
)
BACKBONES = {
    backbone.name: backbone
    for backbone in (
        Backbone("resnet18", architectures.TIMM_RESNETS["resnet18"], "timm/resnet18.tv_in1k"),
        Backbone("resnet50", architectures.TIMM_RESNETS["resnet50"], "timm/resnet50.tv_in1k"),
        Backbone("dinov2_small", _make_dinov2(384), "facebook/dinov2-small"),
        Backbone("dinov2_base", _make_dinov2(768), "facebook/dinov2-base"),
        Backbone("siglip_base", _SIGLIP_BASE, "google/siglip-base-patch16-224"),
        Backbone("siglip2_base", _SIGLIP_BASE, "google/siglip2-base-patch16-224"),
        Backbone("siglip2_large", _SIGLIP_LARGE, "google/siglip2-large-patch16-256", 256),
        Backbone("wrn_28_2", WideResNet()),
        Backbone("cnn", CNN()),
        Backbone("mlp", MLP(hidden=(100, 100))),
    )
}


def _build_pretrained_backbone(name: str, source: str) -> Backbone:
    module, image_size = architectures.build_pretrained_network(source)
    return Backbone(name=name, module=module, weights=source, image_size=image_size)


def find_backbone(name: str, weights: str | None = None) -> Backbone:
    """Looks up a backbone and pins the revision of its weights.

    Args:
      name: A key of `BACKBONES`, a Hugging Face id or a local model directory.
      weights: Overrides the backbone's weights: "none", a .safetensors file, or another model,
        whose config then defines the architecture.

    Raises:
      UserError: If `name` or `weights` is unknown or unsupported.
    """
    if name in BACKBONES:
        backbone = BACKBONES[name]
    elif "/" in name or os.path.exists(name):
        source = hub.resolve_revision(name)
        if os.path.isfile(source):
            raise UserError(
                f"The backbone {name} is a file. Expected a model directory or a Hugging Face id."
                " To load a weights file, set model.weights."
            )
        backbone = _build_pretrained_backbone(name, source)
    else:
        raise make_unknown_name_error("backbone", name, BACKBONES)
    weights = weights or backbone.weights or "none"
    if weights == "none":
        return dataclasses.replace(backbone, weights=None)
    source = hub.resolve_revision(weights)
    if os.path.isfile(source) or source == hub.resolve_revision(backbone.weights or source):
        return dataclasses.replace(backbone, weights=source)
    return _build_pretrained_backbone(name, source)

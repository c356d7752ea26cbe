"""Builds a network from a pretrained model's `config.json`."""

import os
from typing import Any

import flax.linen as nn

from rankmatch_jax.networks import layers
from rankmatch_jax.networks.pretrained import hub
from rankmatch_jax.networks.resnet import ResNet
from rankmatch_jax.networks.vit import TransformerConfig, ViT
from rankmatch_jax.utils.errors import UserError

TIMM_RESNETS = {
    "resnet18": ResNet((2, 2, 2, 2)),
    "resnet26": ResNet((2, 2, 2, 2), bottleneck=True),
    "resnet34": ResNet((3, 4, 6, 3)),
    "resnet50": ResNet((3, 4, 6, 3), bottleneck=True),
    "resnet101": ResNet((3, 4, 23, 3), bottleneck=True),
    "resnet152": ResNet((3, 8, 36, 3), bottleneck=True),
}
_TRANSFORMER_TYPES = ("vit", "dinov2", "dinov2_with_registers", "siglip", "siglip2")
_ACTIVATIONS: dict[str, Any] = dict(
    gelu="gelu", gelu_pytorch_tanh="gelu_tanh", gelu_new="gelu_tanh"
)
_REQUIRED_RESNET_CONFIG = dict(
    hidden_act="relu", downsample_in_first_stage=False, downsample_in_bottleneck=False
)


def parse_transformer_config(config: dict[str, Any], model_type: str) -> TransformerConfig:
    """Converts a Hugging Face config. Missing keys take the defaults of `transformers`."""
    is_siglip, is_dino = model_type.startswith("siglip"), model_type.startswith("dinov2")
    activation = config.get("hidden_act", "gelu_pytorch_tanh" if is_siglip else "gelu")
    if activation not in _ACTIVATIONS:
        raise UserError(
            f"hidden_act is '{activation}' in the config of this {model_type} model."
            f" Expected one of: {', '.join(_ACTIVATIONS)}."
        )
    hidden_dim, mlp_dim = config.get("hidden_size", 768), config.get("intermediate_size", 3072)
    if is_dino:
        mlp_dim = int(hidden_dim * config.get("mlp_ratio", 4))
    use_swiglu = config.get("use_swiglu_ffn", False)
    return TransformerConfig(
        hidden_dim=hidden_dim,
        depth=config.get("num_hidden_layers", 12),
        head_count=config.get("num_attention_heads", 12),
        mlp_dim=(int(mlp_dim * 2 / 3) + 7) // 8 * 8 if use_swiglu else mlp_dim,
        activation="swiglu" if use_swiglu else _ACTIVATIONS[activation],
        epsilon=config.get("layer_norm_eps", 1e-12 if model_type == "vit" else 1e-6),
        layer_scale=is_dino,
        qkv_bias=config.get("qkv_bias", True),
    )


def _build_transformer(config: dict[str, Any], model_type: str) -> tuple[nn.Module, int]:
    config = config.get("vision_config", config)
    has_registers = model_type == "dinov2_with_registers"
    network = ViT(
        config=parse_transformer_config(config, model_type),
        patch_size=config.get("patch_size", 14 if model_type == "dinov2" else 16),
        class_token=not model_type.startswith("siglip"),
        register_count=config.get("num_register_tokens", 4) if has_registers else 0,
    )
    if model_type.startswith("dinov2"):
        network = network.clone(mean=layers.IMAGENET_MEAN, std=layers.IMAGENET_STD)
    if model_type == "siglip2":
        return network, round(config.get("num_patches", 256) ** 0.5) * network.patch_size
    return network, config.get("image_size", 224)


def _build_resnet(config: dict[str, Any]) -> nn.Module:
    for key, expected in _REQUIRED_RESNET_CONFIG.items():
        if config.get(key, expected) != expected:
            raise UserError(f"{key} is {config[key]} in this ResNet's config. Expected {expected}.")
    bottleneck = config.get("layer_type", "bottleneck") == "bottleneck"
    output_widths = config.get("hidden_sizes", (256, 512, 1024, 2048))
    return ResNet(
        stage_sizes=tuple(config.get("depths", (3, 4, 6, 3))),
        bottleneck=bottleneck,
        stem=config.get("embedding_size", 64),
        widths=tuple(width // 4 if bottleneck else width for width in output_widths),
    )


def _read_image_processor(source: str) -> dict[str, Any]:
    """Returns the image processor's settings, which transformers 5 nests in another file."""
    flat_file, nested_file = "preprocessor_config.json", "processor_config.json"
    has_flat_file = hub.has_file(source, flat_file)
    # The nested settings take precedence, but an offline cache may hold only the flat file.
    if (os.path.isabs(source) or not has_flat_file) and hub.has_file(source, nested_file):
        nested = hub.read_config(source, nested_file).get("image_processor")
        if nested:
            return nested
    return hub.read_config(source, flat_file) if has_flat_file else {}


def _parse_image_size(processor: dict[str, Any]) -> int | None:
    size = (processor.get("do_center_crop") and processor.get("crop_size")) or processor.get("size")
    return size.get("height", size.get("shortest_edge")) if isinstance(size, dict) else size


def _parse_normalization(mean: Any, std: Any) -> dict[str, Any]:
    """Returns the module fields `mean` and `std` as RGB tuples, omitting any that is None."""
    return {
        name: tuple(value) if isinstance(value, list | tuple) else (value,) * 3
        for name, value in (("mean", mean), ("std", std))
        if value is not None
    }


def build_pretrained_network(source: str) -> tuple[nn.Module, int]:
    """Returns the module, with its pixel normalization, and the image size of a pinned model."""
    config = hub.read_config(source)
    model_type = config.get("architecture") or config.get("model_type", "unknown")
    model_type = model_type.removesuffix("_vision_model")
    if model_type in TIMM_RESNETS:
        processor = config.get("pretrained_cfg", {})
        fields = _parse_normalization(processor.get("mean"), processor.get("std"))
        return TIMM_RESNETS[model_type].clone(**fields), processor.get("input_size", [224])[-1]
    if model_type == "resnet":
        network, image_size = _build_resnet(config), 224
    elif model_type in _TRANSFORMER_TYPES:
        network, image_size = _build_transformer(config, model_type)
    else:
        raise UserError(
            f"{source} has model_type '{model_type}'."
            " Expected ViT, DINOv2, SigLIP, SigLIP 2 or a standard ResNet."
        )
    processor = _read_image_processor(source)
    if not processor.get("do_normalize", True):
        processor |= {"image_mean": 0, "image_std": 1}
    fields = _parse_normalization(processor.get("image_mean"), processor.get("image_std"))
    return network.clone(**fields), _parse_image_size(processor) or image_size

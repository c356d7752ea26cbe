"""Converts safetensors files with PyTorch names and layouts to Flax variables."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import safetensors
from flax import traverse_util

from rankmatch_jax.networks.pretrained import hub
from rankmatch_jax.utils.errors import UserError

POSITIONS_PATH = "params/layer0/positions"

# Tensors that no backbone uses: classifiers, BatchNorm counters and SigLIP's text tower.
_UNUSED_TENSOR_PATTERN = re.compile(
    r"(timm_model\.)?fc\.|classifier\.|(vit\.)?pooler\.|.*num_batches_tracked|.*mask_token|text_model\.|logit_"
)

# Regex substitutions that convert a PyTorch name to a Flax path when applied in order.
_RENAMES: list[tuple[str, Any]] = [
    (r"^(vision_model|text_model|vit|dinov2|dinov2_with_registers|resnet|timm_model)\.", ""),
    # ResNet in transformers' layout
    (r"^embedder\.embedder", "layer0"),
    (r"^encoder\.stages\.(\d+)\.layers", lambda match: f"layer{int(match[1]) + 1}"),
    (r"\.(\d+)\.layer\.(\d)", lambda match: f".{match[1]}_{int(match[2]) + 1}"),
    (r"\.0\.shortcut", ".0_shortcut"),
    (r"\.convolution\.", ".conv."),
    (r"\.normalization\.", ".bn."),
    # ResNet in timm's layout
    (r"^(conv|bn)1\.", r"layer0.\1."),
    (r"\.(\d+)\.(conv|bn)(\d)\.", r".\1_\3.\2."),
    (r"\.0\.downsample\.0\.", ".0_shortcut.conv."),
    (r"\.0\.downsample\.1\.", ".0_shortcut.bn."),
    (r"running_", ""),
    # ViT
    (r"^embeddings\.patch_embedding(s\.projection)?", "layer0.patches"),
    (r"^embeddings\.position_embedding.*", "layer0.positions"),
    (r"^embeddings\.cls_token", "layer0.token"),
    (r"^embeddings\.register_tokens", "layer0.registers"),
    (r"^encoder\.layers?\.(\d+)", lambda match: f"layer{int(match[1]) + 1}"),
    (r"^(post_layernorm|layernorm|final_layer_norm)", "norm"),
    (r"^head\.", "pool."),
    (r"(layer_)?norm1|layernorm_before", "norm"),
    (r"(layer_)?norm2|layernorm(_after)?", "mlp.norm"),
    (r"(attention|self_attn)\.(output\.dense|out_proj)", "out"),
    (r"attention\.attention\.", ""),
    (r"self_attn\.q_proj", "query"),
    (r"self_attn\.k_proj", "key"),
    (r"self_attn\.v_proj", "value"),
    (r"intermediate\.dense|mlp\.weights_in", "mlp.fc1"),
    (r"output\.dense|mlp\.weights_out", "mlp.fc2"),
    (r"layer_(scale\d)\.lambda1", r"\1"),
]


def _make_bicubic_matrix(old_size: int, new_size: int) -> np.ndarray:
    """Returns PyTorch's bicubic weights, `[new_size, old_size]`. JAX uses a different kernel."""
    centers = (np.arange(new_size) + 0.5) * old_size / new_size - 0.5
    taps = np.floor(centers)[:, None].astype(int) + np.arange(-1, 3)
    d, a = np.abs(taps - centers[:, None]), -0.75  # Keys' cubic kernel at distance `d`.
    weights = np.where(d <= 1, ((a + 2) * d - a - 3) * d**2 + 1, a * (((d - 5) * d + 8) * d - 4))
    return np.einsum("nt,nto->no", weights, np.eye(old_size)[taps.clip(0, old_size - 1)])


def _resize_positions(
    positions: np.ndarray, grid_shape: tuple[int, ...], antialias: bool
) -> np.ndarray:
    """Interpolates square position embeddings to `grid_shape`, preserving the class token's."""
    old_size = int(len(positions) ** 0.5)
    if grid_shape == (old_size, old_size):
        return positions
    row_matrix, column_matrix = (
        np.asarray(jax.image.resize(np.eye(old_size), (new_size, old_size), "cubic"))
        if antialias
        else _make_bicubic_matrix(old_size, new_size)
        for new_size in grid_shape
    )
    prefix, grid = np.split(positions.astype(np.float32), [len(positions) - old_size**2])
    grid = grid.reshape(old_size, old_size, -1)
    grid = np.einsum("yi,xj,ijc->yxc", row_matrix, column_matrix, grid, optimize=True)
    return np.concatenate([prefix, grid.reshape(-1, grid.shape[-1])])


def _convert_tensor(name: str, tensor: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the Flax path and layout of a PyTorch tensor, splitting packed QKV projections."""
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    module, _, leaf = name.rpartition(".")
    if leaf.startswith("in_proj_"):
        for projection, chunk in zip(("query", "key", "value"), np.split(tensor, 3), strict=True):
            yield from _convert_tensor(f"pool.{projection}.{leaf.removeprefix('in_proj_')}", chunk)
        return
    if leaf == "weight":
        leaf = "scale" if tensor.ndim == 1 else "kernel"
        tensor = tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T
        if module.endswith("patches"):
            tensor = tensor.reshape(-1, tensor.shape[-1])
    elif leaf in ("token", "probe"):
        tensor = tensor.reshape(-1)
    elif leaf in ("positions", "registers"):
        tensor = tensor.reshape(-1, tensor.shape[-1])
    collection = "batch_stats" if leaf in ("mean", "var") else "params"
    yield f"{collection}.{module}.{leaf}".replace(".", "/"), tensor


def read_tensors(source: str, name_filter: Callable[[str], bool]) -> dict[str, np.ndarray]:
    """Reads the tensors whose PyTorch names pass `name_filter`, keyed by Flax path."""
    tensors: dict[str, np.ndarray] = {}
    for path in hub.list_weight_files(source):
        try:
            with safetensors.safe_open(path, "numpy") as file:
                for name in filter(name_filter, file.keys()):
                    tensors.update(_convert_tensor(name, file.get_tensor(name)))
        except safetensors.SafetensorError as error:
            raise UserError(f"{path} is not a readable safetensors file: {error}") from error
    return tensors


def load_pretrained_weights(
    source: str, template: dict[str, Any], grid_shape: tuple[int, ...] = ()
) -> dict[str, np.ndarray]:
    """Loads every variable of a backbone from a pinned model.

    Args:
      source: A pinned model; see `hub.resolve_revision`.
      template: The nested variables of the backbone. Only their shapes are read.
      grid_shape: The rows and columns of a ViT's patches; empty for a square.

    Returns:
      float32 arrays by path, with position embeddings resized to match `template`.

    Raises:
      UserError: If a tensor is missing or unexpected, or has the wrong shape.
    """
    shapes = {path: x.shape for path, x in traverse_util.flatten_dict(template, sep="/").items()}
    tensors = read_tensors(source, lambda name: not _UNUSED_TENSOR_PATTERN.match(name))
    if POSITIONS_PATH in tensors and POSITIONS_PATH in shapes:
        antialias = "params/layer0/registers" in tensors  # As in DINOv2 with registers.
        grid_shape = grid_shape or (int(shapes[POSITIONS_PATH][0] ** 0.5),) * 2
        tensors[POSITIONS_PATH] = _resize_positions(tensors[POSITIONS_PATH], grid_shape, antialias)
    mismatches = {
        "missing": sorted(shapes.keys() - tensors.keys()),
        "unexpected": sorted(tensors.keys() - shapes.keys()),
        "with the wrong shape": [
            f"{path} with shape {tensors[path].shape}, expected {shape}"
            for path, shape in shapes.items()
            if path in tensors and tensors[path].shape != shape
        ],
    }
    errors = [f"{len(x)} {cause}, such as {x[0]}" for cause, x in mismatches.items() if x]
    if errors:
        raise UserError(f"Tensors of '{source}' do not match the backbone: {'; '.join(errors)}.")
    return {path: np.ascontiguousarray(tensor, np.float32) for path, tensor in tensors.items()}

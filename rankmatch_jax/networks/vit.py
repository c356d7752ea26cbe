"""A vision transformer that loads the weights of ViT, DINOv2 and SigLIP.

Reference: Dosovitskiy et al., "An image is worth 16x16 words", ICLR 2021.
"""

import dataclasses
import functools
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from rankmatch_jax.networks import layers, rematerialization
from rankmatch_jax.networks.cpu_kernels import cpu_ops
from rankmatch_jax.networks.layers import Dense

_EMBEDDING_INITIALIZER = nn.initializers.normal(0.02)


@dataclasses.dataclass(frozen=True)
class TransformerConfig:
    """The architecture of a stack of transformer blocks.

    Attributes:
      hidden_dim: The dimension of a token.
      depth: The number of blocks.
      head_count: The number of attention heads.
      mlp_dim: The hidden dimension of each block's MLP.
      activation: The MLP's activation; "gelu_tanh" is the tanh approximation of GELU.
      epsilon: The epsilon of LayerNorm.
      layer_scale: Whether each residual branch has a learned scale per channel (LayerScale).
      qkv_bias: Whether the query, key and value projections have a bias.
    """

    hidden_dim: int
    depth: int
    head_count: int
    mlp_dim: int
    activation: Literal["gelu", "gelu_tanh", "swiglu"] = "gelu"
    epsilon: float = 1e-6
    layer_scale: bool = False
    qkv_bias: bool = True

    def count_activations(self, batch_size: int, token_count: int) -> int:
        """Estimates how many values one block stores for its backward pass."""
        per_token = 10 * self.hidden_dim + 3 * self.mlp_dim + 2 * self.head_count * token_count
        return batch_size * token_count * per_token


def compute_attention(
    query: Array, key: Array, value: Array, head_count: int, train: bool
) -> Array:
    """Computes multi-head attention, `softmax(Q K^T / sqrt(head_dim)) V`.

    Args:
      query: `[batch, query_tokens, hidden_dim]`.
      key: `[batch, tokens, hidden_dim]`.
      value: `[batch, tokens, hidden_dim]`.
      head_count: The number of heads, a divisor of `hidden_dim`.
      train: Whether a gradient is required. cuDNN's backward pass needs an even token count.

    Returns:
      The concatenated outputs of the heads, `[batch, query_tokens, hidden_dim]`.
    """
    head_dim = query.shape[-1] // head_count
    q, k, v = (x.reshape(*x.shape[:2], head_count, head_dim) for x in (query, key, value))
    has_cudnn_shape = q.shape == k.shape and head_dim % 8 == 0 and not (train and q.shape[1] % 2)
    has_cudnn = not cpu_ops.is_cpu_backend() and layers.has_fast_bfloat16_gpu()
    if has_cudnn and has_cudnn_shape and q.dtype == jnp.bfloat16:
        return jax.nn.dot_product_attention(q, k, v, implementation="cudnn").reshape(query.shape)
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    logits = jnp.einsum("bhqd,bhkd->bhqk", q * head_dim**-0.5, k).astype(jnp.float32)
    return (jax.nn.softmax(logits).astype(v.dtype) @ v).swapaxes(1, 2).reshape(query.shape)


class FeedForward(nn.Module):
    """LayerNorm followed by a two-layer MLP."""

    config: TransformerConfig
    dtype: Any

    @nn.compact
    def __call__(self, x: Array) -> Array:
        config = self.config
        x = nn.LayerNorm(config.epsilon, name="norm")(x)
        if config.activation == "swiglu":
            x = Dense(2 * config.mlp_dim, self.dtype, name="fc1")(x)
            x = nn.silu(x[..., : config.mlp_dim]) * x[..., config.mlp_dim :]
        else:
            x = Dense(config.mlp_dim, self.dtype, name="fc1")(x)
            x = nn.gelu(x, approximate=config.activation == "gelu_tanh")
        return Dense(config.hidden_dim, self.dtype, name="fc2")(x)


class Block(nn.Module):
    """A pre-norm transformer block over `[batch, tokens, hidden_dim]`."""

    config: TransformerConfig
    dtype: Any
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        config = self.config
        dense = functools.partial(Dense, config.hidden_dim, self.dtype)

        def scale_branch(name: str, y: Array) -> Array:
            if config.layer_scale:
                y *= self.param(name, nn.initializers.ones, (config.hidden_dim,))
            return layers.apply_dropout(y, self.dropout, train)

        y = nn.LayerNorm(config.epsilon, name="norm")(x)
        query, key, value = (dense(config.qkv_bias, name=n)(y) for n in ("query", "key", "value"))
        y = compute_attention(query, key, value, config.head_count, train)
        x = x + scale_branch("scale1", dense(name="out")(y))
        return x + scale_branch("scale2", FeedForward(config, self.dtype, name="mlp")(x))


class AttentionPool(nn.Module):
    """SigLIP's multi-head attention pooling: one learned query attends to all tokens."""

    config: TransformerConfig
    dtype: Any

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        dense = functools.partial(Dense, self.config.hidden_dim, self.dtype)
        query = self.param("probe", _EMBEDDING_INITIALIZER, (self.config.hidden_dim,))
        query = dense(name="query")(query + jnp.zeros_like(tokens[:, :1]))
        key, value = (dense(name=name)(tokens) for name in ("key", "value"))
        x = compute_attention(query, key, value, self.config.head_count, train=True)
        x = dense(name="out")(x)[:, 0]
        return x + FeedForward(self.config, self.dtype, name="mlp")(x)


class Embedding(nn.Module):
    """Maps images to tokens: the class token and registers, if any, then the patches."""

    hidden_dim: int
    patch_size: int
    class_token: bool
    register_count: int
    dtype: Any

    @nn.compact
    def __call__(self, images: Array) -> Array:
        def make_embeddings(name: str, *leading_shape: int) -> Array:
            return self.param(name, _EMBEDDING_INITIALIZER, (*leading_shape, self.hidden_dim))

        batch_size, patch_size = images.shape[0], self.patch_size
        row_count, column_count = images.shape[1] // patch_size, images.shape[2] // patch_size
        patch_count = row_count * column_count
        x = images[:, : row_count * patch_size, : column_count * patch_size]
        x = x.reshape(batch_size, row_count, patch_size, column_count, 3 * patch_size)
        x = x.swapaxes(2, 3).reshape(batch_size, patch_count, 3 * patch_size**2)
        x = Dense(self.hidden_dim, self.dtype, name="patches")(x).astype(jnp.float32)
        if not self.class_token:
            return x + make_embeddings("positions", patch_count)
        positions = make_embeddings("positions", 1 + patch_count)
        prefix = make_embeddings("token") + positions[:1]
        if self.register_count:
            prefix = jnp.concatenate([prefix, make_embeddings("registers", self.register_count)])
        return jnp.concatenate([prefix + jnp.zeros_like(x[:, :1]), x + positions[1:]], axis=1)


class ViT(nn.Module):
    """Maps images in [0, 255] to pooled features.

    The embedding is `layer0`, and the blocks are `layer1` and up.

    Attributes:
      config: The architecture of the blocks.
      patch_size: The side length of a patch in pixels.
      class_token: Whether the pooled output is a class token. If not, it is `AttentionPool`.
      register_count: The number of register tokens.
      mean: The channel means for `normalize_pixels`.
      std: The channel standard deviations for `normalize_pixels`.
      frozen_layer_count: The number of lowest layers that training does not update.
      dropout: The dropout rate on each residual branch.
      precision: The dtype of the matrix products.
    """

    config: TransformerConfig
    patch_size: int
    class_token: bool = False
    register_count: int = 0
    mean: layers.Color = (0.5, 0.5, 0.5)
    std: layers.Color = (0.5, 0.5, 0.5)
    frozen_layer_count: int = 0
    dropout: float = 0.0
    precision: layers.Precision = "auto"

    @property
    def depth(self) -> int:
        return self.config.depth

    def __call__(self, images: Array, train: bool = False) -> Array:
        return self.encode(images, train)[0]

    @nn.compact
    def encode(self, images: Array, train: bool = False) -> tuple[Array, list[Array]]:
        """Returns the pooled features and each block's `[batch, patches, hidden_dim]` output."""
        config, dtype = self.config, layers.get_compute_dtype(self.precision)
        x = Embedding(
            hidden_dim=config.hidden_dim,
            patch_size=self.patch_size,
            class_token=self.class_token,
            register_count=self.register_count,
            dtype=dtype,
            name="layer0",
        )(layers.normalize_pixels(images, self.mean, self.std))
        block_class: Any = Block
        trained_block_count = config.depth + 1 - max(self.frozen_layer_count, 1)
        activation_count = trained_block_count * config.count_activations(*x.shape[:2])
        if train and rematerialization.should_rematerialize(activation_count, dtype):
            block_class = nn.remat(Block, static_argnums=(2,))
        patch_tokens = []
        for index in range(1, config.depth + 1):
            x = block_class(config, dtype, self.dropout, name=f"layer{index}")(x, train)
            patch_tokens.append(x[:, int(self.class_token) + self.register_count :])
        x = nn.LayerNorm(config.epsilon, name="norm")(x)
        pooled = x[:, 0] if self.class_token else AttentionPool(config, dtype, name="pool")(x)
        return pooled, patch_tokens

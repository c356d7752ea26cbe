"""SigLIP's text tower, which embeds class names for zero-shot classification."""

import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax import traverse_util
from jax import Array

from rankmatch_jax.networks.pretrained import hub
from rankmatch_jax.networks.pretrained.architectures import parse_transformer_config
from rankmatch_jax.networks.pretrained.weights import POSITIONS_PATH, read_tensors
from rankmatch_jax.networks.vit import Block, TransformerConfig
from rankmatch_jax.utils import cache

log = logging.getLogger(__name__)

PROMPT_TEMPLATES = ("{}", "a photo of {}.", "a picture that shows {}.", "this is {}.")
_TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
_TOKEN_EMBEDDING_KEY = "text_model.embeddings.token_embedding.weight"


class TextTower(nn.Module):
    """Maps token embeddings, `[batch, tokens, hidden_dim]`, to `[batch, output_dim]`.

    Attention is bidirectional, and the last token is the pooled output.
    """

    config: TransformerConfig
    output_dim: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for index in range(1, self.config.depth + 1):
            x = Block(self.config, jnp.float32, name=f"layer{index}")(x, train=False)
        x = nn.LayerNorm(self.config.epsilon, name="norm")(x[:, -1])
        return nn.Dense(self.output_dim, name="pool")(x)


def _is_siglip_1(tokenizer_config: dict[str, Any]) -> bool:
    return tokenizer_config.get("tokenizer_class") == "SiglipTokenizer"


def _get_vocabulary_file(tokenizer_config: dict[str, Any]) -> str:
    return "spiece.model" if _is_siglip_1(tokenizer_config) else "tokenizer.model"


def has_text_tower(source: str) -> bool:
    """Returns whether the model has a text tower and the SentencePiece file that it needs."""
    if os.path.isfile(source) or "text_config" not in hub.read_config(source):
        return False
    if hub.has_file(source, _TOKENIZER_CONFIG_FILE) and hub.has_file(
        source, _get_vocabulary_file(hub.read_config(source, _TOKENIZER_CONFIG_FILE))
    ):
        return True
    log.info("%s has no SentencePiece tokenizer, so zero-shot logits are disabled.", source)
    return False


def _tokenize(source: str, texts: Sequence[str], length: int) -> np.ndarray:
    """Returns token ids, `[texts, length]`, with an end-of-sequence token and padding."""
    import sentencepiece

    config = hub.read_config(source, _TOKENIZER_CONFIG_FILE)
    vocabulary_path = hub.fetch_file(source, _get_vocabulary_file(config))
    tokenizer = sentencepiece.SentencePieceProcessor(str(vocabulary_path))
    # SigLIP 1 was trained on text without punctuation.
    encoded = tokenizer.encode([t.rstrip(".") if _is_siglip_1(config) else t for t in texts])
    suffix = [tokenizer.eos_id()] + [tokenizer.piece_to_id(config["pad_token"])] * length
    return np.array([(token_ids[: length - 1] + suffix)[:length] for token_ids in encoded])


def _embed_tokens(source: str, texts: Sequence[str], length: int) -> np.ndarray:
    """Returns token embeddings, `[texts, length, hidden_dim]`."""
    token_ids, inverse = np.unique(_tokenize(source, texts, length), return_inverse=True)
    for path in hub.list_weight_files(source):
        with safetensors.safe_open(path, "numpy") as file:
            if _TOKEN_EMBEDDING_KEY in file.keys():  # noqa: SIM118
                # Reads only the required rows, since the full table can take almost 1 GB.
                table = file.get_slice(_TOKEN_EMBEDDING_KEY)
                embeddings = np.concatenate([table[i : i + 1] for i in token_ids.tolist()])
    return embeddings[inverse.reshape(len(texts), length)].astype(np.float32)


def _embed_prompts(source: str, class_names: Sequence[str]) -> Iterator[np.ndarray]:
    """Yields the mean of the L2-normalized prompt embeddings of each class."""
    tensors = read_tensors(
        source, lambda name: name.startswith("text_model.") and name != _TOKEN_EMBEDDING_KEY
    )
    positions = tensors.pop(POSITIONS_PATH).astype(np.float32)
    config = parse_transformer_config(hub.read_config(source)["text_config"], "siglip")
    apply_tower = jax.jit(TextTower(config, output_dim=len(tensors["params/pool/bias"])).apply)
    variables = jax.device_put(traverse_util.unflatten_dict(tensors, sep="/"))
    prompts = [template.format(name) for name in class_names for template in PROMPT_TEMPLATES]
    tokens = _embed_tokens(source, prompts, len(positions)) + positions
    for class_tokens in np.split(tokens, len(class_names)):
        embeddings = np.asarray(apply_tower(variables, class_tokens))
        yield (embeddings / np.linalg.norm(embeddings, axis=-1, keepdims=True)).mean(0)


def embed_labels(source: str, class_names: Sequence[str], embedding_dim: int) -> np.ndarray:
    """Embeds class names by prompt ensembling over `PROMPT_TEMPLATES`, with a disk cache.

    Args:
      source: A pinned SigLIP or SigLIP 2 model; see `hub.resolve_revision`.
      class_names: The text to insert into each template.
      embedding_dim: The output dimension of the text tower.

    Returns:
      The mean normalized embedding of each class, `[classes, embedding_dim]`.
    """
    disk_cache = cache.DiskCache("text", hub.get_weights_version(source), PROMPT_TEMPLATES)
    keys = [cache.hash_values([name]) for name in class_names]

    def embed_missing(indices: Any) -> Iterator[np.ndarray]:
        return _embed_prompts(source, [class_names[index] for index in indices])

    embeddings = cache.CachedArray(disk_cache, keys, (embedding_dim,), np.float32, embed_missing)
    return embeddings[np.arange(len(class_names))]

"""Low-rank adaptation (LoRA) of a ViT: each linear layer of a block computes `x W + (x A) B`.

An adapter is the two variables `lora_a` and `lora_b` beside a layer's `kernel`. `layers.Dense`
applies them wherever they are present, so the module is the same with and without adapters.

Reference: Hu et al., "LoRA: Low-rank adaptation of large language models", ICLR 2022.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from rankmatch_jax.networks.layers import LORA_A, LORA_B
from rankmatch_jax.networks.registry import Variables

_BLOCK_KERNEL_PATTERN = re.compile(
    r"backbone/params/layer(\d+)/(query|key|value|out|mlp/fc.)/kernel"
)


def initialize_adapters(
    weights: Mapping[str, Any], rank: int, frozen_layer_count: int, seed: tuple[int, ...]
) -> Variables:
    """Initializes `A` from a normal distribution of variance `1 / fan_in`, and `B` with zeros.

    Args:
      weights: The backbone's variables, by `backbone/...` path. Only their shapes are read.
      rank: The inner dimension of `A B`.
      frozen_layer_count: The number of lowest layers, the embedding included, without adapters.
      seed: Determines `A`.

    Returns:
      `A`, `[in_features, rank]`, and `B`, `[rank, out_features]`, for each adapted layer.
    """
    rng, adapters = np.random.default_rng(seed), {}
    for path in sorted(weights):
        match = _BLOCK_KERNEL_PATTERN.fullmatch(path)
        if match and int(match[1]) >= frozen_layer_count:
            prefix, (in_features, out_features) = path.removesuffix("kernel"), weights[path].shape
            a = rng.normal(scale=in_features**-0.5, size=(in_features, rank))
            adapters[prefix + LORA_A] = a.astype(np.float32)
            adapters[prefix + LORA_B] = np.zeros((rank, out_features), np.float32)
    return adapters


def select_adapters(variables: Variables) -> Variables:
    """Returns the factors `A` and `B` among `variables`."""
    return {path: x for path, x in variables.items() if path.endswith((LORA_A, LORA_B))}


def merge_adapters(variables: Variables, weights: Variables) -> tuple[Variables, Variables]:
    """Replaces each adapter by the kernel `W + A B`.

    Args:
      variables: The adapters and the head, with a leading member axis for several networks.
      weights: The backbone's frozen variables in float32, which the members share.

    Returns:
      The merged kernels and the head, and the variables of `weights` that had no adapter.
    """
    adapters = select_adapters(variables)
    merged = {path: x for path, x in variables.items() if path not in adapters}
    for prefix in (path.removesuffix(LORA_A) for path in adapters if path.endswith(LORA_A)):
        update = adapters[prefix + LORA_A] @ adapters[prefix + LORA_B]
        merged[f"{prefix}kernel"] = weights[f"{prefix}kernel"] + update
    return merged, {path: x for path, x in weights.items() if path not in merged}

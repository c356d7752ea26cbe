"""Labels a network's variables for freezing, regularization and learning rates."""

import re
from typing import NamedTuple

from rankmatch_jax.networks.head import BackboneWithHead
from rankmatch_jax.networks.registry import Variables
from rankmatch_jax.networks.resnet import ResNet
from rankmatch_jax.networks.small import MLP
from rankmatch_jax.networks.vit import ViT


class ParameterLabel(NamedTuple):
    """How training treats one variable.

    Attributes:
      is_frozen: It is in one of the lowest `model.frozen_layers` layers, and is never updated.
      is_head: Its learning rate is multiplied by `train.head_multiplier`.
      has_weight_decay: It is a kernel or an embedding, so weight decay and the L2 penalty apply.
      has_group_lasso: It is the input kernel of an MLP, so `train.sparsity` applies.
      layer_index: `N` if it is in the backbone's module `layerN`, so `train.layer_decay` applies.
    """

    is_frozen: bool
    is_head: bool
    has_weight_decay: bool
    has_group_lasso: bool
    layer_index: int | None = None


def _parse_layer_index(path: str) -> int | None:
    match = re.search(r"/layer(\d+)/", path)
    return int(match[1]) if match else None


def label_parameters(network: BackboneWithHead, variables: Variables) -> dict[str, ParameterLabel]:
    """Labels `variables`, whose paths are `component/collection/layer/...`, by path."""
    backbone = network.backbone
    frozen_count = backbone.frozen_layer_count if isinstance(backbone, ResNet | ViT) else 0
    frozen_layers = {f"layer{index}" for index in range(frozen_count)}
    vector_ndim = 2 if network.network_count > 1 else 1
    return {
        path: ParameterLabel(
            is_frozen=path.split("/")[2] in frozen_layers,
            is_head=path.startswith("head/"),
            has_weight_decay=value.ndim > vector_ndim,
            has_group_lasso=isinstance(backbone, MLP) and path == "backbone/params/layer0/kernel",
            layer_index=_parse_layer_index(path),
        )
        for path, value in variables.items()
    }


def split_frozen_variables(
    network: BackboneWithHead, variables: Variables
) -> tuple[Variables, Variables]:
    """Returns the trainable variables, and the frozen ones, which all ensemble members share."""
    labels = label_parameters(network, variables)
    trainable = {path: value for path, value in variables.items() if not labels[path].is_frozen}
    frozen = {path: value for path, value in variables.items() if labels[path].is_frozen}
    return trainable, network.select_member(frozen, 0)

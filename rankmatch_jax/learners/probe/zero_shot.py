"""Zero-shot logits from SigLIP text embeddings of the class names."""

import dataclasses
import itertools
import re
from collections.abc import Sequence

from rankmatch_jax.data.tables.table import tokenize_name
from rankmatch_jax.learners.frozen_backbone import FrozenBackbone
from rankmatch_jax.learners.probe.gaussian_process import GaussianProcess
from rankmatch_jax.learners.probe.kernel_sets import locate_features
from rankmatch_jax.models.encoder import find_encoder
from rankmatch_jax.models.kernels import DotProductKernel, LinearKernel
from rankmatch_jax.networks import text

TEXT_WEIGHT_PRIOR = (0.0, 0.5)  # Mean and std of the weight of zero-shot logits of unit variance.


def make_class_prompts(class_names: Sequence[str]) -> list[str]:
    """Returns each name's words without those common to all; `[]` unless all are distinct words."""
    tokenized = [tokenize_name(name) for name in class_names]
    common_words = set.intersection(*map(set, tokenized))
    prompts = [" ".join(word for word in words if word not in common_words) for words in tokenized]
    are_words = all(re.search(r"[^\W\d]{2}|[^\x00-\x7f]", prompt) for prompt in prompts)
    return prompts if are_words and len(set(prompts)) == len(prompts) else []


def build_text_classifiers(
    encoders: Sequence[FrozenBackbone], process: GaussianProcess, prompts: Sequence[str]
) -> list[DotProductKernel]:
    """Builds the zero-shot classifiers of each encoder that has a text tower.

    Args:
      encoders: The backbones that `process.featurizers` apply to each image, in order.
      process: Provides the feature standardization and the reference set.
      prompts: One text per class, from `make_class_prompts`; empty for no classifier.

    Returns:
      Functions from kernel inputs to `[rows, classes]` logits: for each encoder a linear one and,
      if the process has a nearest-neighbor kernel, its average over the neighbors.
    """
    kernel_set, classifiers = process.kernel_set, list[DotProductKernel]()
    pairs = zip(process.featurizers, locate_features(process.featurizers), strict=True)
    encoder_slices = [slices for featurizer, slices in pairs if find_encoder(featurizer)]
    for encoder, slices in zip(itertools.cycle(encoders), encoder_slices):
        source, columns = str(encoder.backbone.weights), slices[0].columns
        if not prompts or not text.has_text_tower(source):
            continue
        embeddings = text.embed_labels(source, prompts, columns.stop - columns.start)
        weights = kernel_set.feature_std[columns, None] * (embeddings - embeddings.mean(0)).T
        logits = kernel_set.reference.features[:, columns] @ weights
        logit_std = max(logits.std(), 1e-12)
        classifiers.append(LinearKernel(columns=columns, weights=weights / logit_std))
        if knn_kernels := kernel_set.knn_kernels:
            classifiers.append(dataclasses.replace(knn_kernels[0], values=logits / logit_std))
    return classifiers

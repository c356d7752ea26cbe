"""A synthetic data set: weighted averages of two handwritten digits, labeled with the weights."""

import numpy as np

from rankmatch_jax.data.config import DataConfig
from rankmatch_jax.data.dataset import Dataset
from rankmatch_jax.data.decoding.input_spec import ImageSpec
from rankmatch_jax.tasks import DISTRIBUTION

SPLIT_SIZES = {"train": 4000, "test": 1000}


def read_demo(config: DataConfig) -> Dataset:
    """Generates 8 x 8 images from scikit-learn's digits, with a fixed seed."""
    from sklearn.datasets import load_digits

    digits, rng = load_digits(), np.random.default_rng(0)
    # The training and test splits use disjoint config images.
    index_sets = np.split(rng.permutation(len(digits.images)), [1400])
    sizes = zip(index_sets, SPLIT_SIZES.values(), strict=True)
    pairs = np.concatenate([rng.choice(indices, (size, 2)) for indices, size in sizes])
    first_weights = rng.uniform(0.6, 1, len(pairs))
    weights = np.stack([first_weights, 1 - first_weights], axis=-1)
    images = np.einsum("np,npyx->nyx", weights, digits.images[pairs]) * 255 / 16
    targets = np.einsum("np,npc->nc", weights, np.eye(10)[digits.target[pairs]])
    splits = [split for split, size in SPLIT_SIZES.items() for _ in range(size)]
    ids = [f"blend_{index}" for index in range(len(pairs))]
    names = [f"digit_{d}" for d in range(10)]
    pixels = images.round().astype(np.uint8)
    return Dataset(ids, pixels, targets, names, DISTRIBUTION, ImageSpec(), splits=splits)

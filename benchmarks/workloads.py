"""This library's benchmark workloads. `python -m benchmarks.workloads FUNCTION JSON` prints JSON.

A function `time_*` times `window_count` windows of `step_count` steps. A function `serve_*` is a
worker of `benchmarks.interleaved`.
"""

import dataclasses
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
import scipy.io

from benchmarks.step import StepBenchmark
from rankmatch_jax import get_config, load
from rankmatch_jax.config.schema import LEARNERS
from rankmatch_jax.data.decoding.input_spec import ImageSpec
from rankmatch_jax.data.readers.emotions import build_vote_dataset
from rankmatch_jax.data.samples import Inputs
from rankmatch_jax.learners.augmentation_selection import STRONG_AUGMENTATIONS, WEAK_AUGMENTATIONS
from rankmatch_jax.learners.frozen_backbone import FrozenBackbone
from rankmatch_jax.learners.solvers.base import SolverInputs
from rankmatch_jax.metrics import distribution_metrics
from rankmatch_jax.networks import registry
from rankmatch_jax.networks.head import flatten_variables
from rankmatch_jax.training import loop, runtime
from rankmatch_jax.training.config import AugmentConfig
from rankmatch_jax.training.step import train_step
from rankmatch_jax.utils import cache, files
from third_party.peers.timing import serve_workloads

IMAGE_COUNT, CLASS_COUNT = 512, 6  # As in `third_party/peers/images.py`.

_PEER_SETTINGS = {
    "data.task": "distribution",
    "data.num_labeled": 100,
    "model.resize": "stretch",
    "augment.labeled": "weak",
    "rankmatch.pseudo_labels": "fixed",
    **{
        f"augment.{name}": getattr(AugmentConfig(), name)
        for name in WEAK_AUGMENTATIONS + STRONG_AUGMENTATIONS
    },
}


def _generate_images(image_count: int, image_size: int) -> np.ndarray:
    shape = (image_count, image_size, image_size, 3)
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def _get_precision(use_bfloat16: bool) -> str:
    return "bfloat16" if use_bfloat16 else "float32"


def _write_random_weights(module: Any, image_size: int, directory: Path) -> str:
    """Writes random weights of a ViT to `directory`, and returns the file's path."""
    rng, path = np.random.default_rng(0), directory / "model.safetensors"
    shapes = registry.infer_shapes(module, (image_size, image_size, 3))[1]["params"]
    arrays = {
        name.replace("/", "."): 0.02 * rng.standard_normal(x.shape, np.float32)
        + name.endswith("scale")
        for name, x in flatten_variables(shapes).items()
    }
    safetensors.numpy.save_file(arrays, path)
    return str(path)


def _create_random_weights(backbone: str, image_size: int) -> str:
    module = registry.BACKBONES[backbone].module
    return _write_random_weights(module, image_size, cache.get_cache_directory())


def _create_step_benchmark(
    step_count: int,
    window_count: int,
    backbone: str,
    image_size: int,
    batch_size: int = 32,
    unlabeled_batch_size: int = 32,
    weak_view_count: int = 2,
    lora_rank: int = 0,
    use_bfloat16: bool = False,
    run_count: int = 1,
    overrides: dict[str, Any] | None = None,
) -> StepBenchmark:
    """Returns the RankMatch step of `recipe=paper` on random images, with the peer's settings."""
    settings = _PEER_SETTINGS | {
        "model.backbone": backbone,
        "model.image_size": image_size,
        "model.precision": _get_precision(use_bfloat16),
        "train.batch_size": batch_size,
        "train.unlabeled_batch_size": unlabeled_batch_size,
        "rankmatch.weak_views": weak_view_count,
        "model.lora_rank": lora_rank,
        "model.weights": _create_random_weights(backbone, image_size) if lora_rank else "none",
        **(overrides or {}),
    }
    dataset = build_vote_dataset(
        ids=[*map(str, range(IMAGE_COUNT))],
        images=[*_generate_images(IMAGE_COUNT, image_size)],
        votes=np.random.default_rng(0).dirichlet(np.ones(CLASS_COUNT), IMAGE_COUNT),
        class_names=[f"class_{index}" for index in range(CLASS_COUNT)],
    )
    configs = [get_config("custom:recipe=paper", settings, seed=seed) for seed in range(run_count)]
    return StepBenchmark(configs, step_count, window_count, dataset)


def serve_train_step(step_count: int, **arguments: Any) -> Any:
    """Serves `step_count` steps of the training loop, which samples and augments the batches."""
    reports = loop.iterate_training(_create_step_benchmark(step_count, 10_000, **arguments).jobs)

    def run_steps() -> int:
        losses = next(reports)[0].step_logs["loss"]
        if not np.isfinite(losses).all():
            raise RuntimeError(f"The losses are {losses}. Expected finite values.")
        return len(losses)

    serve_workloads({"": run_steps}, device=jax.devices()[0].device_kind, jax=jax.__version__)


def time_augmentation(image_size: int, step_count: int, window_count: int) -> Any:
    """Times the augmentation of one RankMatch batch."""
    return _create_step_benchmark(step_count, window_count, "cnn", image_size).time_augmentation()


def time_sweep(step_count: int, **arguments: Any) -> Any:
    """Times one vmapped step of `run_count` runs, in the second of two windows."""
    result = _create_step_benchmark(step_count, 1, **arguments).time_training()
    return {"step_seconds": result["seconds"]}


def serve_features(
    backbone: str, image_size: int, batch_size: int, step_count: int, use_bfloat16: bool
) -> Any:
    """Serves the extraction of all probe features, from pixels on the host to the host."""
    network = registry.find_backbone(backbone, _create_random_weights(backbone, image_size))
    network = network.replace_fields(precision=_get_precision(use_bfloat16))
    encoder = FrozenBackbone(network, image_size).get_encoder(ImageSpec())
    images = _generate_images(step_count * batch_size, image_size)
    serve_workloads({"": lambda: len(encoder(images))}, device=jax.devices()[0].device_kind)


def write_trivial_encoder(directory: str) -> Any:
    """Writes a model directory with a ViT of 224 px whose cost is negligible beside decoding."""
    config = {"model_type": "vit", "patch_size": 32, "hidden_size": 8, "intermediate_size": 8}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    files.write_json(Path(directory, "config.json"), config)
    _write_random_weights(registry.find_backbone(directory).module, 224, Path(directory))


def serve_extraction(backbone: str, image_directory: str) -> Any:
    """Serves the hashing, decoding, encoding and caching of files, from an empty cache."""
    encoder = FrozenBackbone(registry.find_backbone(backbone), 224).get_encoder(ImageSpec())
    paths, parent = sorted(Path(image_directory).glob("*.jpg")), cache.get_cache_directory()

    def extract_features() -> int:
        os.environ["RANKMATCH_CACHE"] = tempfile.mkdtemp(dir=parent)
        features = encoder.featurize(Inputs.from_values(paths, ImageSpec()))
        return len(features[np.arange(len(paths))])

    serve_workloads({"": extract_features})


def serve_prediction(workdir: str, image_directory: str) -> Any:
    """Serves `Predictor.predict` on files."""
    predictor, paths = load(workdir), sorted(Path(image_directory).glob("*.jpg"))
    serve_workloads({"": lambda: len(predictor.predict(paths))})


def compute_loss(batch_path: str, weights_path: str) -> Any:
    """Computes the loss of one unaugmented batch, and saves the batch and head to `batch_path`."""
    overrides = {"model.weights": weights_path, "augment.enabled": False}
    benchmark = _create_step_benchmark(1, 1, "resnet18", 112, overrides=overrides)
    batch, state = benchmark.batch, benchmark.job.state
    head = {name: state.variables[f"head/params/linear/{name}"] for name in ("kernel", "bias")}
    arrays = {"labeled": batch.labeled, "unlabeled": batch.unlabeled, "targets": batch.targets}
    safetensors.numpy.save_file(head | arrays, batch_path)
    with jax.default_matmul_precision("highest"):
        step = jax.jit(train_step, static_argnums=0)
        _, metrics = step(benchmark.job.step_config, benchmark.job.step_inputs, state, batch)
    return {"loss": float(metrics["loss"])}


def time_clss(data_directory: str, step_count: int, window_count: int, seeds: list[int]) -> Any:
    """Times one vmapped CLSS step on the PDE data, with one run per seed."""
    configs = [
        get_config("pde:recipe=paper", {"data.dir": data_directory}, seed=seed) for seed in seeds
    ]
    return StepBenchmark(configs, step_count, window_count).time_training()


def time_solver(data_path: str, method: str, iteration_fraction: float) -> Any:
    """Times compiling, fitting and predicting, and returns the training KL divergence too."""
    import sklearn.cluster
    import sklearn.linear_model  # noqa: F401  Imported here to exclude it from the timing.

    arrays, solver = scipy.io.loadmat(data_path), LEARNERS[method]()
    names = [f.name for f in dataclasses.fields(solver) if f.name in ("iterations", "steps")]
    settings = {name: max(round(iteration_fraction * getattr(solver, name)), 1) for name in names}
    settings |= {"l2": 0} if method == "ldl_lrr" else {}  # PyLDL's has no penalty.
    # The smallest penalty in the search grid of the default recipe.
    settings |= {"l2": solver.search_grid[-1]} if method in ("bfgs", "df_ldl") else {}
    x = arrays["features"]
    d = arrays["labels"]
    solver = dataclasses.replace(solver, **settings)
    start_time = time.perf_counter()
    h = solver.predict(jax.device_get(solver.solve(SolverInputs(x, d, x[:0], 1))), x)
    seconds = time.perf_counter() - start_time
    kl, constant = (distribution_metrics(d, p)["kl"] for p in (h, 0 * d + d.mean(0)))
    return {"seconds": [seconds], "kl": kl, "constant_kl": constant}


if __name__ == "__main__":
    runtime.configure_runtime()
    # Compilation is timed from scratch, unless the caller sets a cache directory.
    jax.config.update("jax_enable_compilation_cache", "JAX_COMPILATION_CACHE_DIR" in os.environ)
    result = globals()[sys.argv[1]](**json.loads(sys.argv[2])) or {}
    stats = jax.devices()[0].memory_stats()
    if stats:
        result["device_mb"] = stats["peak_bytes_in_use"] / 2**20
    print(json.dumps(result))

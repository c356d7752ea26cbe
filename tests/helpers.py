import contextlib
import importlib
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rankmatch_jax import UserError, from_arrays, get_config
from rankmatch_jax.config import builders, loading, resolve
from rankmatch_jax.config.components import DatasetInfo
from rankmatch_jax.data.validation import validate_dataset
from rankmatch_jax.networks import registry
from rankmatch_jax.networks.pretrained import hub
from rankmatch_jax.storage.run_directory import read_metrics_log
from rankmatch_jax.tasks import TASKS

ROOT = Path(__file__).parents[1]
REFERENCES = json.loads((ROOT / "tests/references.json").read_text())
SMALL_CNN = {"model.backbone": "cnn", "model.image_size": 8, "train.batch_size": 8}


def require_real_data(name):
    """Returns the path of a real dataset, or skips the test if it is absent."""
    path = Path(os.environ.get("RANKMATCH_TEST_DATA", ROOT.parent / "shared/data"), name)
    if not path.exists():
        pytest.skip(f"needs {name} under RANKMATCH_TEST_DATA")
    return path


def start_command(name, *arguments, **environment):
    return subprocess.Popen(
        [sys.executable, "-m", f"rankmatch_jax.{name}", *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_for_command(process, status=0):
    """Returns the command's stdout, or its stderr if the expected `status` is not 0."""
    try:
        stdout, stderr = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == status, stderr
    assert "Traceback" not in stderr
    return stderr if status else stdout


def run_command(name, *arguments, status=0, **environment):
    return wait_for_command(start_command(name, *arguments, **environment), status)


def call_main(name, *arguments):
    """Runs a command in this process, which saves the startup time, and returns its stdout."""
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        importlib.import_module(f"rankmatch_jax.{name}").main([*map(str, arguments)])
    return stdout.getvalue()


def format_flags(settings):
    return [f"--config.{key}={value}" for key, value in settings.items()]


def make_cpu_environment(device_count):
    return {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(device_count)}


def make_toy_arrays(task, row_count=200, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 6))
    if task == "regression":
        return x, 40 + 10 * x[:, :1] + 3 * x[:, 1:2]
    powers = np.exp(1.5 * x[:, :3])
    return x, powers / powers.sum(-1, keepdims=True)


def draw_categorical_labels(rng, task, row_count, biases):
    """Returns 0/1 targets with one column for each logit bias, and their true probabilities."""
    logits = 2 * rng.normal(size=(row_count, len(biases))) + biases
    if task.is_distribution:
        probabilities = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
        return rng.multinomial(1, probabilities).astype(float), probabilities
    probabilities = 1 / (1 + np.exp(-logits))
    return rng.binomial(1, probabilities).astype(float), probabilities


def make_toy_dataset(task, **options):
    return from_arrays(*make_toy_arrays(task), **options)


def write_toy_file(directory, task):
    x, y = make_toy_arrays(task)
    np.savez(directory / f"{task}.npz", features=x, labels=y)
    return directory / f"{task}.npz"


def make_toy_config(settings=None, **overrides):
    base = {"data.labeled_fraction": 0.4, "train.steps": 200}
    return get_config("features", base | (settings or {}), **overrides)


def save_image(path, seed, size=12, color=None):
    """Writes an image of seeded noise, blended with `color` if one is passed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(seed).integers(0, 256, (size, size, 3))
    pixels = noise if color is None else 0.1 * noise + 0.9 * np.asarray(color)
    Image.fromarray(pixels.astype(np.uint8)).save(path)
    return path


def write_photo_table(directory, row_count=40):
    """Writes images whose RGB color encodes their vote counts, and a table of them."""
    votes = np.random.default_rng(0).multinomial(10, [1 / 3] * 3, row_count)
    for row, counts in enumerate(votes):
        save_image(directory / f"photos/{row}.png", row, color=counts * 25)
    lines = [f"photos/{row}.png,{r},{g},{b}" for row, (r, g, b) in enumerate(votes)]
    (directory / "votes.csv").write_text("\n".join(["image,red,green,blue", *lines]) + "\n")
    return directory / "votes.csv"


def require_pretrained(name):
    """Returns a pretrained backbone, or skips the test if its weights are unavailable."""
    try:
        backbone = registry.find_backbone(name)
        hub.list_weight_files(backbone.weights)
    except UserError:
        pytest.skip(f"needs the weights of {name}")
    return backbone


def unpack_tiny_model(directory, name="siglip"):
    """Unpacks a tiny model with random weights, in the directory layout of transformers."""
    shutil.unpack_archive(ROOT / "tests/networks/tiny_models.zip", directory / "tiny")
    return str(directory / "tiny" / name)


def make_samples(data, labeled_count=None):
    """Returns all rows as training samples, of which the first `labeled_count` are labeled."""
    validated = validate_dataset(data)
    indices = np.arange(len(validated.digests))
    return validated.make_samples(
        indices, indices[:labeled_count], validated.fit_input_spec(indices)
    )


def build_learner(
    config, task="distribution", modality="image", labeled_count=400, unlabeled_count=3500
):
    """Returns the learner of a config, and the resolved config by dotted key."""
    dataset_info = DatasetInfo(
        task=TASKS[task],
        modality=modality,
        labeled_count=labeled_count,
        unlabeled_count=unlabeled_count,
    )
    settings = loading.parse_settings(config)
    resolved = resolve.resolve_settings(settings, dataset_info)
    builders.warn_if_method_is_unused(settings, resolved)
    return builders.build_learner(resolved, dataset_info), dict(resolved)


def kill_at_step(process, directory, step):
    """Sends SIGKILL once the run's log has reached a step."""
    try:
        while not any(line["step"] >= step for line in read_metrics_log(directory)):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
    finally:
        process.kill()
    assert process.wait() == -signal.SIGKILL

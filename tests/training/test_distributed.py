"""Training on several devices and processes, and the runtime setup."""

import shutil
import socket
from pathlib import Path

import jax
import numpy as np
import pytest

from rankmatch_jax import UserError, get_config, score_run, train
from rankmatch_jax.storage.run_directory import RunDirectory, read_metrics_log
from rankmatch_jax.training import runtime, sharding
from tests.helpers import (
    SMALL_CNN,
    format_flags,
    kill_at_step,
    make_cpu_environment,
    make_toy_config,
    make_toy_dataset,
    run_command,
    start_command,
    unpack_tiny_model,
    wait_for_command,
    write_photo_table,
    write_toy_file,
)

SETTINGS = {
    "train.steps": 60,
    "train.checkpoint_every": 10,
    "train.learning_rate": 1e-4,
    "train.batch_size": 8,
    "train.unlabeled_batch_size": 8,
    "data.labeled_fraction": 0.5,
}


@pytest.fixture(autouse=True)
def _share_compiled_programs(monkeypatch):
    """Gives subprocesses this process's compilation cache, whatever their `RANKMATCH_CACHE`."""
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", jax.config.values["jax_compilation_cache_dir"])


def start_two_processes(arguments, device_count, cache_directories):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    environment = make_cpu_environment(device_count) | {
        "RANKMATCH_COORDINATOR": address,
        "RANKMATCH_PROCESSES": "2",
    }
    return [
        start_command(
            "main", *arguments, RANKMATCH_PROCESS=str(n), RANKMATCH_CACHE=str(path), **environment
        )
        for n, path in enumerate(cache_directories)
    ]


def kill_and_compare_losses(workers, run_directory, reference_directory):
    """Kills `workers` at step 25, checks their losses, and returns their standard errors."""
    try:
        kill_at_step(workers[1], run_directory, 25)
    finally:
        for worker in workers:
            worker.kill()
    losses, expected = (
        [line["loss"] for line in read_metrics_log(directory)]
        for directory in (run_directory, reference_directory)
    )
    assert len(losses) < 60
    np.testing.assert_allclose(losses, expected[: len(losses)], rtol=2e-3, atol=1e-4)
    return [worker.communicate()[1] for worker in workers]


def assert_finished_on_four_devices(run_directory, expected_results):
    results = RunDirectory(run_directory).results
    assert len(results["devices"]) == 4
    assert results["test"] == pytest.approx(expected_results["test"], rel=2e-3, abs=1e-4)
    assert [line["step"] for line in read_metrics_log(run_directory)] == list(range(1, 61))
    assert score_run(run_directory) == results["test"]  # On one device.


def read_feature_entries(cache_directory):
    return {path.name: path.read_bytes() for path in cache_directory.glob("entries/features-*/*/*")}


def test_train_on_images_gives_same_results_for_any_processes_and_caches(tmp_path, monkeypatch):
    settings = SETTINGS | SMALL_CNN | {"data.file": write_photo_table(tmp_path)}
    settings |= {"model.teacher": unpack_tiny_model(tmp_path), "model.student_share": 0.5}
    single_cache, cold_cache, warm_cache, new_cache = (tmp_path / f"cache{n}" for n in range(4))
    monkeypatch.setenv("RANKMATCH_CACHE", str(single_cache))
    expected_results = train(get_config("custom", settings), tmp_path / "single")
    expected_entries = read_feature_entries(single_cache)
    assert len(expected_entries) == 40
    shutil.copytree(single_cache, warm_cache)
    for path in sorted(warm_cache.glob("entries/features-*/*/*"))[:31]:
        path.unlink()

    arguments = ["--config=custom", *format_flags(settings), f"--workdir={tmp_path / 'run'}"]
    workers = start_two_processes(arguments, 1, [cold_cache, warm_cache])
    logs = kill_and_compare_losses(workers, tmp_path / "run", tmp_path / "single")
    assert "encodes 16 of 31" in logs[0] and "encodes 15 of 31" in logs[1]

    run_command("main", *arguments, RANKMATCH_CACHE=str(new_cache), **make_cpu_environment(4))
    assert_finished_on_four_devices(tmp_path / "run", expected_results)
    for directory in (cold_cache, warm_cache, new_cache):
        assert read_feature_entries(directory) == expected_entries


def test_train_killed_on_two_processes_resumes_on_four_devices_with_same_result(tmp_path):
    settings = SETTINGS | {"data.file": write_toy_file(tmp_path, "regression")}
    settings |= {"model.teacher": "none"}
    expected_results = train(get_config("features", settings), tmp_path / "single")
    arguments = ["--config=features", *format_flags(settings), f"--workdir={tmp_path / 'run'}"]
    workers = start_two_processes(arguments, 1, 2 * [tmp_path / "cache"])
    kill_and_compare_losses(workers, tmp_path / "run", tmp_path / "single")
    workers = start_two_processes(arguments, 2, 2 * [tmp_path / "cache"])
    assert ["Test metric" in wait_for_command(worker) for worker in workers] == [True, False]
    assert_finished_on_four_devices(tmp_path / "run", expected_results)


def test_make_mesh_with_indivisible_batch_raises(monkeypatch):
    monkeypatch.setattr("jax.device_count", lambda: 3)
    with pytest.raises(UserError, match="train.batch_size is 32.*3 devices.*33"):
        sharding.make_mesh({"train.batch_size": 32})


def test_train_with_default_settings_does_not_configure_process(tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "_configure_allocator", pytest.fail)
    before = dict(jax.config.values)
    train(make_toy_config(method="ridge"), tmp_path, data=make_toy_dataset("regression"))
    assert jax.config.values == before


def test_train_with_unused_gpu_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "has_nvidia_gpu", lambda: True)
    monkeypatch.setattr("jax.default_backend", lambda: "cpu")
    monkeypatch.setattr(type(jax.config), "values", jax.config.values | {"jax_platforms": None})
    with pytest.raises(UserError, match="JAX does not use it"):
        train(make_toy_config(), tmp_path)


def test_check_config_matches_with_concurrent_initialization_reports_mismatch(
    tmp_path, monkeypatch
):
    train(make_toy_config(method="knn"), tmp_path / "other", data=make_toy_dataset("distribution"))
    glob = Path.glob

    def initialize_then_glob(directory, pattern):
        shutil.copytree(tmp_path / "other", directory)
        return glob(directory, pattern)

    monkeypatch.setattr(Path, "glob", initialize_then_glob)
    with pytest.raises(UserError, match="seed: 1 there, 2 here"):
        RunDirectory(tmp_path / "run").check_config_matches({"seed": 2}, {})


@pytest.mark.parametrize(
    ("visible", "tasks", "local_id", "variables", "expected"),
    [
        ("0,1,2,3", "4(x2)", 2, {}, [2]),
        ("0,1,2,3", "1(x2)", 0, {}, [0, 1, 2, 3]),
        ("0,1,2,3", "4,2", 1, {}, [1, 3]),
        ("3", "4(x2)", 3, {}, [0]),
        ("2,3", "2(x2)", 1, {"SLURM_GPUS_PER_TASK": "2"}, [0, 1]),
        ("", "4(x2)", 1, {}, None),
    ],
)
def test_get_slurm_device_ids_for_each_layout_partitions_gpus(
    visible, tasks, local_id, variables, expected
):
    slurm = {
        "SLURM_STEP_TASKS_PER_NODE": tasks,
        "SLURM_NODEID": "1",
        "SLURM_LOCALID": str(local_id),
    }
    assert (
        runtime.get_slurm_device_ids(slurm | variables | {"CUDA_VISIBLE_DEVICES": visible})
        == expected
    )


def test_compilation_cache_with_truncated_entry_removes_it(tmp_path):
    from jax._src.compilation_cache import compress_executable

    executable = compress_executable(np.random.default_rng(0).bytes(5000))
    (tmp_path / "complete-cache").write_bytes(executable)
    (tmp_path / "truncated-cache").write_bytes(executable[:2000])
    runtime._remove_truncated_executables(tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["complete-cache"]

"""Process setup: distributed initialization, the allocator and the compilation cache."""

import contextlib
import ctypes
import glob
import json
import os
import platform
import re
import warnings
from collections.abc import Mapping
from pathlib import Path

import jax
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache

from rankmatch_jax.utils import cache
from rankmatch_jax.utils.errors import UserError

# The parameters of glibc's `mallopt`.
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def get_slurm_device_ids(environment: Mapping[str, str]) -> list[int] | None:
    """Returns this Slurm task's indices into the visible GPUs, or None if none is visible.

    JAX's default is GPU `SLURM_LOCALID` alone. That leaves GPUs idle with one task per node, and
    does not exist under `--gpus-per-task`.
    """
    visible_gpus = [gpu for gpu in environment.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu]
    if not visible_gpus:
        return None
    # For example, "4(x2),1" means two nodes with 4 tasks and one node with 1 task.
    entries = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])
    task_counts = [int(tasks) for tasks, nodes in entries for _ in range(int(nodes or 1))]
    task_count = task_counts[int(environment["SLURM_NODEID"])]
    device_ids = list(range(len(visible_gpus)))
    resources = environment.get("SLURM_TRES_PER_TASK", "")
    if "SLURM_GPUS_PER_TASK" in environment or "gpu" in resources or len(device_ids) < task_count:
        return device_ids
    return device_ids[int(environment["SLURM_LOCALID"]) :: task_count]


def initialize_distributed() -> None:
    """Connects the processes of a run, if a launcher has set `RANKMATCH_COORDINATOR`."""
    address = os.environ.get("RANKMATCH_COORDINATOR")
    if address is None:
        return
    # Otherwise JAX treats SIGTERM as a preemption notice, and the process does not exit.
    jax.config.update("jax_enable_preemption_service", False)
    if "RANKMATCH_PROCESS" in os.environ:
        jax.distributed.initialize(
            address,
            num_processes=int(os.environ["RANKMATCH_PROCESSES"]),
            process_id=int(os.environ["RANKMATCH_PROCESS"]),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    else:
        jax.distributed.initialize(
            address,
            local_device_ids=get_slurm_device_ids(os.environ),
            cluster_detection_method="slurm",
        )
    # The first collective has a timeout of 30 s, so it must precede any long computation.
    synchronize_processes("initialized")


def synchronize_processes(barrier_name: str) -> None:
    """Blocks until every process has reached the barrier `barrier_name`."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(barrier_name)


def is_primary_process() -> bool:
    """Returns whether this is the process that writes the run directory."""
    return jax.process_index() == 0


def has_nvidia_gpu() -> bool:
    """Returns whether an NVIDIA GPU exists that `CUDA_VISIBLE_DEVICES` does not hide."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return bool(glob.glob("/dev/nvidia[0-9]*")) and not is_hidden


def _configure_allocator() -> None:
    """Makes glibc reuse blocks of up to 32 MB.

    XLA's CPU kernels free their scratch memory after each call, and mapping new pages is slow.
    """
    if platform.libc_ver()[0] == "glibc":
        sizes = {_M_TRIM_THRESHOLD: 2**29, _M_TOP_PAD: 2**26, _M_MMAP_THRESHOLD: 2**25}
        for parameter, size in sizes.items():
            ctypes.CDLL(None).mallopt(parameter, size)


def _remove_truncated_executables(directory: Path) -> None:
    """Deletes cache entries truncated by SIGKILL: JAX writes in place and never replaces them."""
    from jax._src.compilation_cache import decompress_executable

    disk_cache = cache.DiskCache("programs")
    verified_sizes, sizes = json.loads(bytes(disk_cache.get("sizes") or b"{}")), {}
    for path in map(Path, glob.glob(f"{glob.escape(str(directory))}/*-cache")):
        try:
            size = path.stat().st_size
            if verified_sizes.get(path.name) != size:
                decompress_executable(path.read_bytes())
            sizes[path.name] = size
        except Exception:  # The exception type depends on the compressor that JAX uses.
            with contextlib.suppress(OSError):
                path.unlink()
    if sizes != verified_sizes:
        disk_cache.put("sizes", json.dumps(sizes).encode())


def configure_runtime() -> None:
    """Sets up a command's process: the allocator, the compilation cache and `check_gpu_is_used`."""
    _configure_allocator()
    if jax.config.values["jax_compilation_cache_dir"] is None:
        directory = cache.get_cache_directory() / "programs"
        _remove_truncated_executables(directory)
        jax.config.update("jax_compilation_cache_dir", str(directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        # JAX would warn for each executable if the cache is deleted or its disk is full.
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
        compilation_cache.reset_cache()  # An earlier compilation may have marked it as disabled.
    check_gpu_is_used()


def check_gpu_is_used() -> None:
    """Raises `UserError` if JAX ignores an NVIDIA GPU, unless `JAX_PLATFORMS` is set."""
    is_platform_set = bool(jax.config.values["jax_platforms"])
    if jax.default_backend() == "cpu" and has_nvidia_gpu() and not is_platform_set:
        raise UserError(
            "This machine has an NVIDIA GPU, and JAX does not use it. Install its CUDA build with"
            " `pip install 'jax[cuda12]'`, or set JAX_PLATFORMS=cpu to run on the CPU."
        )

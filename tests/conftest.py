import os
from importlib import metadata

import pytest

# The compiled programs are small, so compilation dominates the run time of the tests. These
# settings make it five times faster. The demo's test runs with XLA's defaults.
XLA_FLAGS = ["--xla_backend_optimization_level=1", "--xla_cpu_parallel_codegen_split_count=1"]
if metadata.version("jaxlib").startswith("0.10."):  # XLA aborts on a flag that it has removed.
    XLA_FLAGS.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join([*XLA_FLAGS, os.environ.get("XLA_FLAGS", "")])
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
# The test workers occupy all cores, so further BLAS threads would only spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# These run first, so that the workers finish at the same time.
SLOW_FILES = {
    "test_ages.py",
    "test_backbones.py",
    "test_commands.py",
    "test_distributed.py",
    "test_docs.py",
    "test_export.py",
    "test_format_1.py",
    "test_probe.py",
    "test_step.py",
    "test_sweeps.py",
    "test_training.py",
}


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in SLOW_FILES)


@pytest.fixture
def optimized_compilation():
    """Enables LLVM's optimizations, for a test whose programs run longer than they compile."""
    import jax

    was_disabled = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", was_disabled)


@pytest.fixture
def direct_convolutions(monkeypatch):
    """Disables Winograd convolutions, which are slow to compile and, if unoptimized, to run."""
    monkeypatch.setattr(
        "rankmatch_jax.networks.cpu_kernels.winograd.select_tile_size", lambda x: None
    )


@pytest.fixture(autouse=True, scope="session")
def _isolate_cache(tmp_path_factory):
    """Redirects the caches to a temporary directory that all test workers share."""
    worker_directory = tmp_path_factory.getbasetemp()
    directory = worker_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else worker_directory
    os.environ["RANKMATCH_CACHE"] = str(directory / "cache")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    from rankmatch_jax.training.runtime import configure_runtime

    configure_runtime()  # Enables the compilation cache.

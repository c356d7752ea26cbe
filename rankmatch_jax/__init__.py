"""Semi-supervised label distribution learning and regression in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rankmatch_jax.config.components import DatasetInfo
    from rankmatch_jax.config.loading import get_config
    from rankmatch_jax.config.resolve import resolve_config
    from rankmatch_jax.data.readers.arrays import from_arrays
    from rankmatch_jax.experiments.evaluation import score_run
    from rankmatch_jax.experiments.export import export_run
    from rankmatch_jax.experiments.runner import train
    from rankmatch_jax.inference.predictor import load
    from rankmatch_jax.reporting.page import write_report
    from rankmatch_jax.utils.errors import UserError

__all__ = [
    "DatasetInfo",
    "UserError",
    "export_run",
    "from_arrays",
    "get_config",
    "load",
    "resolve_config",
    "score_run",
    "train",
    "write_report",
]

_LAZY_IMPORTS = {
    "DatasetInfo": "config.components",
    "UserError": "utils.errors",
    "resolve_config": "config.resolve",
    "score_run": "experiments.evaluation",
    "export_run": "experiments.export",
    "from_arrays": "data.readers.arrays",
    "get_config": "config.loading",
    "load": "inference.predictor",
    "train": "experiments.runner",
    "write_report": "reporting.page",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that modules such as `losses` load without the training code.
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY_IMPORTS[name]}"), name)

"""Describes the components of a run's model in one sentence."""

from pathlib import Path

from rankmatch_jax.experiments.controls import CONTROL_KEY
from rankmatch_jax.reporting.experiment_groups import FinishedRun


def _describe_inputs(run: FinishedRun, key: str) -> str:
    encoder = run.config.get(key, "probe")
    return "the feature vectors" if encoder == "probe" else f"frozen {Path(encoder).name} features"


def _describe_probe(run: FinishedRun, encoder_key: str) -> str:
    uses_unlabeled = run.config.get("data.pool_size", 1) and "model.neighbors" in run.config
    rows = "labeled and unlabeled rows" if uses_unlabeled else "labeled rows only"
    return f"Gaussian-process probe on {_describe_inputs(run, encoder_key)} ({rows})"


def describe_model(run: FinishedRun) -> str:
    """Returns the learners of `run`, their inputs, and how they use unlabeled rows."""
    config = run.config
    has_teacher = config.get("model.teacher", "none") != "none"
    if "train.steps" not in config:
        if run.method in ("probe", "supervised"):
            return _describe_probe(run, "model.teacher" if has_teacher else "model.backbone")
        return f"{run.method} alone, on {_describe_inputs(run, 'model.backbone')}"
    network = f"{Path(config.get('model.backbone', 'own')).name} network trained by {run.method}"
    if (weight := config.get(CONTROL_KEY, 1)) != 1:
        network += f", its unlabeled terms times {weight:g}"
    if not has_teacher:
        return f"{network}; no teacher"
    is_distilled = "model.neighbors" in config and config.get("train.distillation")
    distillation = "distills the probe on unlabeled rows" if is_distilled else "no distillation"
    return f"Ensemble of: {_describe_probe(run, 'model.teacher')}; {network} ({distillation})"

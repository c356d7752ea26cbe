"""Records a run's metrics and checkpoints in its directory."""

import functools
import json
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

from rankmatch_jax.models.base import Model
from rankmatch_jax.storage.run_directory import RunDirectory, read_metrics_log
from rankmatch_jax.training import runtime
from rankmatch_jax.training.recorder import Checkpoint, TrainingRecorder
from rankmatch_jax.utils import files

# During training, so that a corrupt checkpoint has one to fall back to.
MIN_RETAINED_CHECKPOINTS = 2

log = logging.getLogger(__name__)


def _find_resumable_checkpoint(run: RunDirectory) -> Checkpoint | None:
    try:
        checkpoints = run.iterate_valid_checkpoints(with_state=True)
        return next((c for c in checkpoints if c.state or c.step == 0), None)
    except files.CorruptFileError as error:
        log.warning("%s Restarting training from step 0.", error)
        return None


class RunRecorder(TrainingRecorder):
    """Writes `metrics.jsonl`, TensorBoard events and checkpoints, on the primary process only.

    Creating it finds the checkpoint to resume from, drops the metrics of later steps, and converts
    the directory to the current format.

    Args:
      run: An initialized run directory, whose lock the primary process holds.
      max_checkpoints: The number of checkpoints to retain.
      validate: Returns a model's validation metrics, by name.
    """

    def __init__(
        self,
        run: RunDirectory,
        max_checkpoints: int,
        validate: Callable[[Model], Mapping[str, float]],
    ) -> None:
        self.run, self._validate = run, validate
        self._max_checkpoints = max(max_checkpoints, MIN_RETAINED_CHECKPOINTS)
        self._latest = _find_resumable_checkpoint(run)
        self._start_step = self._latest.step if self._latest else -1
        if self._start_step > 0:
            log.info("Resuming %s from step %d.", run.path, self._start_step)
        records = [r for r in read_metrics_log(run.path) if r["step"] <= self._start_step]
        self._start_time = time.perf_counter() - (records[-1]["seconds"] if records else 0)
        if runtime.is_primary_process():
            run.checkpoints.clean_up()
            run.upgrade()
            lines = "".join(f"{json.dumps(record)}\n" for record in records)
            files.write_text(run.path / "metrics.jsonl", lines)

    @property
    def seconds(self) -> float:
        """The training time, including that before the run was resumed."""
        return time.perf_counter() - self._start_time

    @functools.cached_property
    def _event_writer(self) -> Any:
        from tensorboardX import SummaryWriter

        purge_step = self._start_step + 1 if self._start_step > 0 else None
        return SummaryWriter(str(self.run.path), purge_step=purge_step)

    def restore_checkpoint(self) -> Checkpoint | None:
        return self._latest

    def log_metrics(self, step: int, values: Mapping[str, float]) -> None:
        if not runtime.is_primary_process():
            return
        values = {**values, "seconds": self.seconds}
        path = self.run.path / "metrics.jsonl"
        with files.wrap_write_errors(path), path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **values}) + "\n")
        for name, value in values.items():
            self._event_writer.add_scalar(name, value, step)

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        if runtime.is_primary_process():
            if checkpoint.logs:
                scores = {f"validation/{k}": v for k, v in self._validate(checkpoint.model).items()}
                self.log_metrics(checkpoint.step, {**checkpoint.logs, **scores})
            self.run.checkpoints.save(checkpoint, self._max_checkpoints)
        self._latest = checkpoint

    def summarize(self, settings: Mapping[str, Any], scores: Mapping[str, float]) -> None:
        """Writes the run's settings and final metrics to TensorBoard's HParams dashboard."""
        from tensorboardX.summary import hparams

        values = {k: v if isinstance(v, int | float) else str(v) for k, v in settings.items()}
        for summary in hparams(values, dict(scores)):
            self._event_writer.file_writer.add_summary(summary)
        for name, value in scores.items():
            self._event_writer.add_scalar(name, value, self._latest.step if self._latest else 0)

    def close(self) -> None:
        if "_event_writer" in vars(self):
            self._event_writer.close()

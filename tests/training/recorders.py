from rankmatch_jax.training.recorder import TrainingRecorder


class MemoryRecorder(TrainingRecorder):
    """Stores every checkpoint in a list, and resumes from the last one."""

    def __init__(self, *checkpoints):
        self.checkpoints = list(checkpoints)

    def restore_checkpoint(self):
        return self.checkpoints[-1] if self.checkpoints else None

    def save_checkpoint(self, checkpoint):
        self.checkpoints.append(checkpoint)

"""Samples batches as a pure function of the step, so that resuming needs no iterator state."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")

SHUFFLE_BLOCK_SIZE = 8192
PREFETCH_SIZE = 4


class Batch(NamedTuple):
    """The labeled and the unlabeled batch of a step.

    Attributes:
      labeled: Inputs, `[batch, *input_shape]`, or their row indices, `[batch]`.
      targets: Scaled targets, `[batch, targets]`.
      unlabeled: Like `labeled`; None if the method has no unlabeled view.
      unlabeled_indices: Indices into the unlabeled set, `[unlabeled_batch]`, or None.
      teacher_predictions: `[unlabeled_batch, targets]`; None without a teacher.
    """

    labeled: Any
    targets: Any
    unlabeled: Any = None
    unlabeled_indices: Any = None
    teacher_predictions: Any = None

    def map_inputs(self, function: Callable[[Any], Any]) -> "Batch":
        """Applies `function` to `labeled` and, unless it is None, to `unlabeled`."""
        unlabeled = None if self.unlabeled is None else function(self.unlabeled)
        return self._replace(labeled=function(self.labeled), unlabeled=unlabeled)


@functools.lru_cache(maxsize=256)
def _shuffle_block(size: int, seed: tuple[int, int], block: int) -> np.ndarray:
    epochs = np.tile(np.arange(size, dtype=np.int32), (max(SHUFFLE_BLOCK_SIZE // size, 1), 1))
    return np.random.default_rng([*seed, block]).permuted(epochs, axis=1).reshape(-1)


def get_shuffled_indices(size: int, seed: tuple[int, int], start: int, stop: int) -> np.ndarray:
    """Slices an infinite sequence of random permutations of `range(size)`.

    Args:
      size: The number of rows in one epoch.
      seed: Determines the sequence.
      start: The first position in the sequence.
      stop: The position after the last.

    Returns:
      Indices, `[stop - start]`.
    """
    block_size = max(SHUFFLE_BLOCK_SIZE // size, 1) * size
    blocks = range(start // block_size, (stop - 1) // block_size + 1)
    indices = np.concatenate([_shuffle_block(size, seed, block) for block in blocks])
    return indices[start % block_size :][: stop - start]


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Generates the batches of one run. It has no access to the targets of unlabeled rows.

    Attributes:
      labeled_indices: Row indices into the inputs, `[labeled]`.
      targets: Scaled targets, `[labeled, targets]`.
      unlabeled_indices: Row indices into the inputs, `[unlabeled]`.
      batch_size: The labeled batch size; 0 selects all labeled rows.
      unlabeled_batch_size: 0 disables the unlabeled batch.
      unlabeled_start_step: Before this step, the unlabeled batch repeats the labeled rows.
      seed: The seed of the shuffles.
      teacher_predictions: Scaled like `targets`, `[unlabeled, targets]`.
    """

    labeled_indices: np.ndarray
    targets: np.ndarray
    unlabeled_indices: np.ndarray
    batch_size: int
    unlabeled_batch_size: int
    unlabeled_start_step: int
    seed: int
    teacher_predictions: np.ndarray | None = None

    def get_batches(self, start_step: int, step_count: int) -> Batch:
        """Returns `step_count` batches of row indices, stacked along a leading axis."""
        stop_step = start_step + step_count

        def draw_indices(stream: int, row_count: int, batch_size: int) -> np.ndarray:
            start, stop = start_step * batch_size, stop_step * batch_size
            indices = get_shuffled_indices(row_count, (self.seed, stream), start, stop)
            return indices.reshape(step_count, batch_size)

        labeled_count = len(self.labeled_indices)
        if self.batch_size:
            indices = draw_indices(0, labeled_count, self.batch_size)
        else:
            indices = np.broadcast_to(np.arange(labeled_count), (step_count, labeled_count))
        labeled, targets = self.labeled_indices[indices], self.targets[indices]
        if not self.unlabeled_batch_size:
            return Batch(labeled=labeled, targets=targets)
        indices = draw_indices(1, len(self.unlabeled_indices), self.unlabeled_batch_size)
        is_supervised = np.arange(start_step, stop_step)[:, None] < self.unlabeled_start_step
        repeated = labeled[:, np.arange(self.unlabeled_batch_size) % labeled.shape[1]]
        predictions = self.teacher_predictions
        return Batch(
            labeled=labeled,
            targets=targets,
            unlabeled=np.where(is_supervised, repeated, self.unlabeled_indices[indices]),
            unlabeled_indices=indices,
            teacher_predictions=None if predictions is None else predictions[indices],
        )


def prefetch_batches(load: Callable[[int], T], steps: range) -> Iterator[T]:
    """Yields `load(step)` for each of `steps`, computed ahead in background threads."""
    import grain  # It imports Orbax, which takes a second.

    dataset = grain.MapDataset.range(steps.start, steps.stop, steps.step).map(load)
    options = grain.ReadOptions(num_threads=2, prefetch_buffer_size=PREFETCH_SIZE)
    return iter(dataset.to_iter_dataset(options))

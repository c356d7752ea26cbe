"""Explains a run's predictions by regions, feature columns and labeled training samples."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rankmatch_jax.data.dataset import FeatureColumn
from rankmatch_jax.data.decoding.input_spec import (
    ImageSpec,
    MultiInputSpec,
    get_height_and_width,
)
from rankmatch_jax.data.samples import get_part_values
from rankmatch_jax.diagnostics import attribution, influence
from rankmatch_jax.experiments.labeling import LabelingContext
from rankmatch_jax.inference.predictor import Predictor
from rankmatch_jax.models import batching
from rankmatch_jax.models.base import FeatureLookup, Featurizer
from rankmatch_jax.models.probe import ProbeModel
from rankmatch_jax.utils.errors import UserError

MAX_IMAGE_SIDE = 512  # Larger images are occluded at this size, unless the model reads more.
THUMBNAIL_SIDE = 160
INFLUENTIAL_SAMPLE_COUNT = 4

# One sample's value by input name: an image or volume source, None if absent, or a vector.
Sample = Mapping[str, Any]


class SpatialExplanation(NamedTuple):
    """The decoded `pixels` of one image or volume, and the `attribution` to their regions."""

    pixels: np.ndarray
    attribution: attribution.Attribution


class ColumnContribution(NamedTuple):
    """The effect of one feature or metadata column.

    Attributes:
      name: The column's header.
      value: The sample's number or category; None for a blank.
      change: The prediction minus the prediction with this column blank, `[targets]`.
    """

    name: str
    value: float | str | None
    change: np.ndarray


class InfluentialSample(NamedTuple):
    """A labeled training sample, with its score for one prediction.

    Attributes:
      sample_id: Its id.
      score: Its weight or similarity.
      targets: Its label, `[targets]`.
      pixels: Its first image or volume, at a small size; None for a vector.
    """

    sample_id: str
    score: float
    targets: np.ndarray
    pixels: np.ndarray | None


@dataclasses.dataclass(frozen=True)
class Explainer:
    """Explains the predictions of `predictor`, with `region_count` occlusions of each image."""

    predictor: Predictor
    region_count: int = attribution.DEFAULT_REGION_COUNT

    def get_sample(self, values: Any, index: int) -> Sample:
        """Returns row `index` of the raw `values` of a batch of inputs."""
        spec, rows = self.predictor.run.manifest.input_spec, values[index : index + 1]
        return {name: get_part_values(rows, spec, name)[0] for name in spec.parts}

    def make_batch(
        self, samples: Sequence[Sample], featurizers: Sequence[Featurizer]
    ) -> FeatureLookup:
        """Returns one batch of at most `predict_chunk_size` samples, for some `featurizers`."""
        spec = self.predictor.run.manifest.input_spec
        is_multi_input = isinstance(spec, MultiInputSpec)
        rows = [tuple(sample.values()) if is_multi_input else sample[""] for sample in samples]

        def raise_error(_: int, message: str) -> None:
            raise UserError(f"An input became unreadable while it was explained: {message}.")

        ((_, batch),) = batching.iterate_raw_batches(
            values=rows if spec.is_spatial else np.array(rows),
            indices=range(len(rows)),
            input_spec=spec,
            featurizers=featurizers,
            on_error=raise_error,
        )
        return batch

    def make_predict_function(self, sample: Sample) -> Callable[[str, Iterable[Any]], np.ndarray]:
        """Returns `predict(name, values)`, which replaces the input `name` by each of `values`.

        The features of the sample's other inputs are computed once.
        """
        model, spec = self.predictor.model, self.predictor.run.manifest.input_spec
        get_original_features = self.make_batch([sample], model.featurizers)

        def predict_chunk(name: str, values: Sequence[Any]) -> np.ndarray:
            batch = self.make_batch([{**sample, name: v} for v in values], model.featurizers)

            def get_features(featurizer: Featurizer) -> np.ndarray:
                if featurizer.input_name in ("", name):
                    return batch(featurizer)
                return get_original_features(featurizer).repeat(len(values), axis=0)

            return np.asarray(model(get_features), np.float64)

        def predict(name: str, values: Iterable[Any]) -> np.ndarray:
            iterator, predictions = iter(values), []
            while chunk := list(itertools.islice(iterator, spec.predict_chunk_size)):
                predictions.append(predict_chunk(name, chunk))
            return np.concatenate(predictions)

        return predict

    def decode_pixels(self, name: str, source: Any, max_side: int) -> np.ndarray:
        """Decodes the input `name`: an image in its own aspect ratio, or a resampled volume.

        Args:
          name: The name of a spatial input.
          source: Its file or array.
          max_side: The maximum length of the result's longest axis.
        """
        spec = self.predictor.run.manifest.input_spec.spatial_parts[name]
        if not isinstance(spec, ImageSpec):
            return spec.decode(source, min(self._max_decode_side, max_side))
        stats, _ = spec.inspect_file(source)
        sides = stats["extent"][:2] * min(max_side / stats["extent"][0], 1)
        longer, shorter = (max(round(side), 1) for side in sides)
        size = (shorter, longer) if stats["aspect_ratio"] > 1 else (longer, shorter)
        return spec.replace_resize("stretch").decode(source, size)

    @functools.cached_property
    def _max_decode_side(self) -> int:
        sizes = [featurizer.decode_size for featurizer in self.predictor.model.featurizers]
        return max(max(get_height_and_width(size)) for size in sizes)

    def attribute_regions(self, sample: Sample) -> dict[str, SpatialExplanation]:
        """Returns the attribution in each image or volume that `sample` has, by input name."""
        manifest, predict = self.predictor.run.manifest, self.make_predict_function(sample)
        explanations = {}
        for name in manifest.input_spec.spatial_parts:
            if sample[name] is None:
                continue
            max_side = max(MAX_IMAGE_SIDE, self._max_decode_side)
            pixels = self.decode_pixels(name, sample[name], max_side)
            result = attribution.compute_attribution(
                predict=functools.partial(predict, name),
                pixels=pixels,
                region_count=self.region_count,
                pools_targets=manifest.task.pools_errors,
            )
            explanations[name] = SpatialExplanation(pixels=pixels, attribution=result)
        return explanations

    def attribute_columns(self, sample: Sample) -> list[ColumnContribution]:
        """Returns the contribution of each feature or metadata column, in the table's order."""
        manifest = self.predictor.run.manifest
        name = next(iter(sample.keys() - manifest.input_spec.spatial_parts), None)
        if name is None:
            return []
        vector = np.asarray(sample[name], np.float64)
        columns = manifest.features or [FeatureColumn(f"feature_{i}") for i in range(len(vector))]
        edges = np.cumsum([0, *(len(column.names) for column in columns)])
        blocks = [slice(*bounds) for bounds in itertools.pairwise(edges)]
        blanks = np.full(len(vector), np.nan)
        blanked = (attribution.occlude_regions(vector, [(block,)], blanks) for block in blocks)
        predict = self.make_predict_function(sample)
        prediction, *alternatives = predict(name, itertools.chain([vector], blanked))
        return [
            ColumnContribution(
                name=column.name,
                value=_get_cell_value(column, vector[block]),
                change=prediction - alternative,
            )
            for column, block, alternative in zip(columns, blocks, alternatives, strict=True)
        ]


def _get_cell_value(column: FeatureColumn, block: np.ndarray) -> float | str | None:
    """Converts a column's number or one-hot `block` back to the value of its cell."""
    if column.categories:
        return next(itertools.compress(column.categories, block == 1), None)
    return None if np.isnan(block[0]) else float(block[0])


class InfluenceFinder:
    """Finds the labeled samples that weigh most in the predictions of a run.

    A probe, alone or as a teacher, has explicit weights. Other models have similarities.
    """

    def __init__(self, explainer: Explainer, context: LabelingContext) -> None:
        """Fits the scorer on `context`. Raises `UserError` if the run's data has changed."""
        if context.changes:
            raise UserError(context.changes.message)
        self._explainer, self._context, self._samples = explainer, context, context.samples
        model, config = explainer.predictor.model, explainer.predictor.run.config
        if isinstance(model.get_submodels().get("teacher", model), ProbeModel):
            pool_size = config.get("data.pool_size", context.probe.pool_size)
            probe = dataclasses.replace(context.probe, pool_size=pool_size)
            self.scorer = influence.fit_weight_scorer(probe, self._samples)
        else:
            self.scorer = influence.fit_similarity_scorer(model, self._samples)

    def find_samples(self, sample: Sample) -> list[InfluentialSample]:
        """Returns the `INFLUENTIAL_SAMPLE_COUNT` highest-scoring samples, in descending order."""
        explainer, samples, scorer = self._explainer, self._samples, self.scorer
        (scores,) = scorer.compute_scores(explainer.make_batch([sample], scorer.featurizers))
        ids, dataset_indices = self._context.validated.dataset.ids, self._context.training_indices
        influences = []
        for score_index in np.argsort(-scores)[:INFLUENTIAL_SAMPLE_COUNT]:
            index = scorer.indices[score_index]
            labeled = explainer.get_sample(samples.inputs.values, index)
            thumbnails = (
                explainer.decode_pixels(name, labeled[name], THUMBNAIL_SIDE)
                for name in samples.inputs.input_spec.spatial_parts
                if labeled[name] is not None
            )
            influences.append(
                InfluentialSample(
                    sample_id=ids[dataset_indices[index]],
                    score=float(scores[score_index]),
                    targets=samples.targets[index],
                    pixels=next(thumbnails, None),
                )
            )
        return influences

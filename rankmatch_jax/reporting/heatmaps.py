"""Draws attributions over their images, for `explain` and for the report on a run."""

from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from rankmatch_jax.diagnostics import attribution
from rankmatch_jax.experiments.explanation import Explainer, SpatialExplanation
from rankmatch_jax.experiments.labeling import LabelingContext
from rankmatch_jax.inference.predictor import Predictor
from rankmatch_jax.reporting.elements import Gallery, ReportElement, Tile, format_number
from rankmatch_jax.storage.manifest import Manifest

DISPLAY_SIDE = 384
HEAT_COLOR, MAX_OPACITY = (255, 140, 0), 0.75
REPORT_PERCENTILES = (5, 50, 95)  # Of the predictions of the target that varies most.
LEGEND = (
    "Orange marks the regions whose occlusion changes the prediction most, in either direction."
    " The strongest one is outlined."
)


def _resize_for_display(array: np.ndarray) -> Image.Image:
    image = Image.fromarray(array)
    width, height = (max(round(side * DISPLAY_SIDE / max(image.size)), 1) for side in image.size)
    return image.resize((width, height), Image.Resampling.BILINEAR)


def _draw_overlay(pixels: np.ndarray, opacity: np.ndarray, outline_mask: np.ndarray) -> np.ndarray:
    """Returns `pixels` in grayscale under `HEAT_COLOR`, with the bounding box of `outline_mask`."""
    gray = np.asarray(_resize_for_display(pixels).convert("L"))[..., None]
    alpha = ndimage.gaussian_filter(np.asarray(_resize_for_display(opacity)), DISPLAY_SIDE / 100)
    alpha = MAX_OPACITY * alpha[..., None]
    overlay = Image.fromarray(((1 - alpha) * gray + alpha * HEAT_COLOR).astype(np.uint8))
    mask = _resize_for_display(outline_mask).point(lambda value: value > 127)
    if box := mask.getbbox():
        draw, corners = ImageDraw.Draw(overlay), (box[0], box[1], box[2] - 1, box[3] - 1)
        draw.rectangle(corners, outline="black", width=3)
        draw.rectangle(corners, outline="white", width=2)
    return np.asarray(overlay)


def draw_views(explanation: SpatialExplanation) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns pairs of an image and its overlay.

    An image has one pair. A volume has a sagittal, a coronal and an axial one, whose slices pass
    through the heat map's peak.
    """
    pixels, (heatmap, top_region, _) = explanation
    opacity, mask = heatmap / (heatmap.max() or 1), np.zeros(heatmap.shape, np.uint8)
    mask[top_region] = 255 * heatmap.any()
    views = [[pixels, opacity, mask]]
    if heatmap.ndim == 3:
        peak = np.median(np.argwhere(heatmap == heatmap.max()), axis=0).astype(int)
        views = [
            [np.rot90(x.take(index, axis)) for x in (pixels[..., 0], opacity, mask)]
            for axis, index in enumerate(peak)
        ]
    return [(np.asarray(_resize_for_display(view[0])), _draw_overlay(*view)) for view in views]


def describe_top_region(
    manifest: Manifest, prediction: np.ndarray, result: attribution.Attribution
) -> str:
    """Returns a sentence on the target that occluding the top region changes most.

    Args:
      manifest: Provides the target names.
      prediction: `[targets]`, without occlusion.
      result: The attribution of that prediction.
    """
    if not result.heatmap.any():
        return "No occlusion changes the prediction."
    column = np.abs(result.top_change).argmax()
    value, change = prediction[column], result.top_change[column]
    return (
        f"Hiding the outlined region changes {manifest.target_names[column]} by"
        f" {format_number(change, sign='+')}, from {format_number(value)}."
    )


def build_evidence_elements(
    predictor: Predictor, context: LabelingContext, ids: Sequence[str], predictions: np.ndarray
) -> Iterator[ReportElement]:
    """Yields the report's gallery of coarse heat maps, or nothing unless the inputs are images.

    Args:
      predictor: The run's model.
      context: The run's unchanged data.
      ids: The scored samples, `[rows]`. Those at `REPORT_PERCENTILES` are shown.
      predictions: Their predictions, `[rows, targets]`.
    """
    manifest, dataset = predictor.run.manifest, context.validated.dataset
    index_by_id = {sample_id: index for index, sample_id in enumerate(dataset.ids)}
    rows = [row for row, sample_id in enumerate(ids) if sample_id in index_by_id]
    if not manifest.input_spec.is_image or not rows:
        return
    values = np.nan_to_num(predictions[rows])
    order = np.array(rows)[np.argsort(values[:, values.var(0).argmax()])]
    ranks = np.unique(np.array(REPORT_PERCENTILES) * len(order) // 100)
    explainer, tiles = Explainer(predictor, attribution.MIN_REGION_COUNT), []
    for row in order[ranks]:
        sample = explainer.get_sample(dataset.inputs, index_by_id[ids[row]])
        for input_name, explanation in explainer.attribute_regions(sample).items():
            ((input_image, overlay),) = draw_views(explanation)
            note = describe_top_region(manifest, predictions[row], explanation.attribution)
            tiles.append(Tile(image=input_image, name=ids[row], note=input_name))
            tiles.append(Tile(image=overlay, name="", note=note))
    caption = (
        f"{LEGEND} Evidence on a watermark, a label or a border reveals a shortcut. The explain"
        " command gives finer maps for any input."
    )
    yield Gallery(caption=caption, tiles=tiles)

"""Tests whether hiding the top-ranked regions changes a prediction more than hiding random ones.

python -m benchmarks.attribution --data=DIRECTORY [--only=hc18,elpv] [--images=12]

DIRECTORY contains suite. For each data set, this trains `recipe=quick` on 60 random rows and ranks
the 4 x 4 regions of other images by their heat map. It hides 3 regions at once, with the background
that the attribution uses and with the median color, which it does not use. Prints one line of JSON
per data set and fill.
"""

import argparse
import functools
import json
import tempfile
from pathlib import Path

import numpy as np

from rankmatch_jax import get_config, load, train
from rankmatch_jax.diagnostics import attribution
from rankmatch_jax.experiments.explanation import Explainer
from rankmatch_jax.utils import files

LABEL_COUNT, HIDDEN_REGION_COUNT, RANDOM_DRAW_COUNT = 60, 3, 3
FILL_NAMES = ("background", "median_color")


def measure_changes(explainer: Explainer, path: Path, rng: np.random.Generator) -> np.ndarray:
    """Returns absolute changes, `[fills, 1 + RANDOM_DRAW_COUNT]`, the top regions' first."""
    sample = {"": path}
    pixels, result = explainer.attribute_regions(sample)[""]
    grid = attribution.make_grid(pixels.shape[:-1])
    rankings = [np.argsort([-result.heatmap[region].sum() for region in grid])]
    rankings += [rng.permutation(len(grid)) for _ in range(RANDOM_DRAW_COUNT)]
    median_color = np.median(pixels, axis=(0, 1)).astype(np.uint8)
    fills = attribution.synthesize_background(pixels), np.broadcast_to(median_color, pixels.shape)
    predict = functools.partial(explainer.make_predict_function(sample), "")
    predictions = predict(
        attribution.occlude_regions(pixels, [grid[i] for i in ranking[:HIDDEN_REGION_COUNT]], fill)
        for fill in fills
        for ranking in rankings
    )
    return np.abs(predictions - predict([pixels])).sum(-1).reshape(len(fills), -1)


def run_benchmark(data_directory: Path, image_count: int, workdir: Path) -> None:
    """Trains on the table in `data_directory`, and prints the mean changes over its images."""
    header, *rows = files.read_csv(data_directory / "table.csv")
    rng = np.random.default_rng(0)
    rows = [[str(data_directory / rows[i][0]), *rows[i][1:]] for i in rng.permutation(len(rows))]
    files.write_csv(workdir / "labels.csv", [header, *rows[:LABEL_COUNT]])
    settings = {"data.file": str(workdir / "labels.csv"), "data.pool_size": 0}
    config = get_config("custom", settings | {"data.test_fraction": 0}, recipe="quick")
    train(config, workdir / "run")
    explainer = Explainer(load(workdir / "run"), attribution.MIN_REGION_COUNT)
    paths = [Path(row[0]) for row in rows[LABEL_COUNT : LABEL_COUNT + image_count]]
    changes = np.array([measure_changes(explainer, path, rng) for path in paths])
    for name, fill_changes in zip(FILL_NAMES, changes.swapaxes(0, 1), strict=True):
        top, random = fill_changes[:, 0], fill_changes[:, 1:].mean(1)
        record = {
            "data": data_directory.name,
            "fill": name,
            "images": len(paths),
            "top_change": top.mean(),
            "random_change": random.mean(),
            "difference_standard_error": (top - random).std(ddof=1) / len(paths) ** 0.5,
            "images_with_larger_top_change": int((top > random).sum()),
        }
        print(json.dumps(record), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, type=Path)
    parser.add_argument("--only", default="hc18,elpv")
    parser.add_argument("--images", type=int, default=12)
    flags = parser.parse_args()
    for name in flags.only.split(","):
        with tempfile.TemporaryDirectory() as workdir:
            run_benchmark(flags.data.resolve() / "suite" / name, flags.images, Path(workdir))


if __name__ == "__main__":
    main()

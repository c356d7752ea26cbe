"""Looks up the published results of Kou et al. (2023) and Dai et al. (2023)."""

import csv
import functools
from pathlib import Path
from typing import NamedTuple

from rankmatch_jax.metrics import HIGHER_IS_BETTER
from rankmatch_jax.reporting.experiment_groups import FinishedRun

_PROTOCOL_NOTES = {
    "pde": "the published checkpoints were selected on the test set",
    "ixi": "our split keeps each subject in one split",
    "agedb": None,
}


class PublishedResult(NamedTuple):
    """A result as the paper prints it, and how its protocol differs from the run's."""

    text: str
    differences: list[str]

    @property
    def cell(self) -> str:
        """The text, with a dagger if the protocol differs."""
        return f"{self.text}†" if self.differences else self.text


@functools.cache
def _load_published_rows() -> list[dict[str, str]]:
    with Path(__file__).with_suffix(".csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _find_comparable_rows(run: FinishedRun, metric: str) -> tuple[list[dict[str, str]], list[str]]:
    """Returns the results for a run's data set and labeled fraction, and protocol differences."""
    config = run.config
    dataset, differences = config["data.name"], []
    if dataset == "features" and Path(config["data.file"]).stem.lower().startswith("emotion6"):
        dataset = "emotion6"
        differences = ["we read precomputed features, not the images"]
    is_downscaled = config.get("model.image_size", 224) < (130 if dataset == "ixi" else 224)
    if config["recipe"] != "paper":
        differences.append("our recipe and backbone are not the paper's")
    elif is_downscaled:
        differences.append("our network or images are smaller than the paper's")
    differences += filter(None, [_PROTOCOL_NOTES.get(dataset, "our split is not the paper's")])
    rows = [
        row
        for row in (_load_published_rows() if config["data.variant"] == "mean" else [])
        if (row["dataset"], row["metric"]) == (dataset, metric)
        and abs(float(row["labeled_fraction"]) / run.labeled_fraction - 1) < 0.03
    ]
    return rows, differences


def find_method_result(run: FinishedRun, metric: str) -> PublishedResult | None:
    """Returns the published result of the run's method, if there is one."""
    rows, differences = _find_comparable_rows(run, metric)
    method = "supervised+prr" if run.config.get("supervised.prr_weight") else run.config["method"]
    for row in rows:
        if row["method"] == method:
            text = f"{row['value']} ± {row['std']}" if row["std"] else row["value"]
            return PublishedResult(text=text, differences=differences)
    return None


def find_best_result(run: FinishedRun, metric: str) -> PublishedResult | None:
    """Returns the best result of any method in the papers' main tables, if there is one."""
    rows, differences = _find_comparable_rows(run, metric)
    rows = [row for row in rows if "ablation" not in row["paper"]]
    if not rows:
        return None
    best = (max if metric in HIGHER_IS_BETTER else min)(rows, key=lambda row: float(row["value"]))
    return PublishedResult(text=f"{best['value']} ({best['method']})", differences=differences)

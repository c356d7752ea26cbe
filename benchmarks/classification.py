"""Compares `recipe=quick` with logistic regression on the same encoder's pooled features.

python -m benchmarks.classification --data=DIRECTORY [--only raf_ml elpv]

DIRECTORY contains raf_ml and suite/elpv. Each data set is cut to 400 random images, and each fold
of a grouped 2-fold split is tested once. Prints one line of JSON per data set and fold.
"""

import argparse
import csv
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, StratifiedGroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import rankmatch_jax
from rankmatch_jax.data.readers.emotions import RAF_CLASSES
from rankmatch_jax.experiments import data_loading
from rankmatch_jax.models.batching import predict_dataset
from rankmatch_jax.tasks import CLASSIFICATION
from rankmatch_jax.utils import files

ROW_COUNT = 400
INVERSE_PENALTIES = np.logspace(-4, 1, 11)


def read_raf_rows(root: Path) -> list[tuple[str, str, str]]:
    """Returns the path, the majority class and the group of each image."""
    rows = []
    for line in (root / "raf_ml/EmoLabel/distribution.txt").read_text().splitlines():
        name, *probabilities = line.split()
        path = root / "raf_ml/Image/aligned" / name.replace(".jpg", "_aligned.jpg")
        rows.append((str(path), RAF_CLASSES[np.array(probabilities, float).argmax()], name))
    return rows


def read_elpv_rows(root: Path) -> list[tuple[str, str, str]]:
    """Returns the path, the defect level and the solar module of each image."""
    directory = root / "suite/elpv"
    with (directory / "table.csv").open() as file:
        return [
            (str(directory / row["image"]), row["defect_probability"][:4], row["group"])
            for row in csv.DictReader(file)
        ]


def subsample_rows(rows: list[tuple[str, str, str]]) -> np.ndarray:
    return np.array(rows)[np.random.default_rng(0).permutation(len(rows))[:ROW_COUNT]]


def score_log_likelihood(estimator: Any, features: np.ndarray, classes: np.ndarray) -> float:
    """Returns the mean log likelihood of the rows whose class was among the training classes."""
    return estimator.predict_log_proba(features)[classes[:, None] == estimator.classes_].mean()


def compare_models(rows: np.ndarray, is_test: np.ndarray, directory: Path) -> dict[str, Any]:
    """Trains both models on the `rows` outside `is_test`, and returns their test metrics."""
    table = np.column_stack([rows, np.where(is_test, "test", "train")]).tolist()
    files.write_csv(directory / "table.csv", [["image", "label", "group", "split"], *table])
    settings = {
        "data.file": str(directory / "table.csv"),
        "data.task": "classification",
        "data.targets": "label",
        "data.group_column": "group",
        "data.pool_size": 0,
    }
    config = rankmatch_jax.get_config("custom:recipe=quick", settings)
    results = rankmatch_jax.train(config, directory / "run")
    predictor = rankmatch_jax.load(directory / "run")
    validated, splits = data_loading.reload_dataset(predictor.run, None, None)
    inputs = validated.make_inputs(predictor.run.manifest.input_spec)
    features = predict_dataset(predictor.model, inputs, predictor.model.compute_embeddings)
    targets, train, test = validated.dataset.targets, *map(splits.get_indices, ("labeled", "test"))
    search = GridSearchCV(
        make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)),
        {"logisticregression__C": INVERSE_PENALTIES},
        scoring=score_log_likelihood,
        cv=StratifiedGroupKFold(5),
        error_score="raise",
    ).fit(features[train], targets[train].argmax(-1), groups=splits.group_ids[train])
    baseline = CLASSIFICATION.compute_metrics(targets[test], search.predict_proba(features[test]))
    return {
        "counts": results["counts"],
        "probe": results["test"],
        "probe_intervals": results["intervals"],
        "logistic_regression": baseline | search.best_params_,
        "constant": results["constant"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    readers = {"raf_ml": read_raf_rows, "elpv": read_elpv_rows}
    parser.add_argument("--only", nargs="+", choices=readers, default=list(readers))
    flags = parser.parse_args()
    for name in flags.only:
        rows = subsample_rows(readers[name](flags.data.absolute()))
        for fold, (_, indices) in enumerate(GroupKFold(2).split(rows, groups=rows[:, 2])):
            with tempfile.TemporaryDirectory() as directory:
                is_test = np.isin(np.arange(len(rows)), indices)
                scores = compare_models(rows, is_test, Path(directory))
            print(json.dumps({"data": name, "fold": fold} | scores), flush=True)


if __name__ == "__main__":
    main()

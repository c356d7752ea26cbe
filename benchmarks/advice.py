"""Scores active learning, conformal intervals, label-error and out-of-distribution detection.

python -m benchmarks.advice --peer=PYTHON --data=DIRECTORY [--only=REGEX]

DIRECTORY contains suite, raf_ml and utkface. Prints one line of JSON per data set, which includes
the scores of MAPIE and cleanlab.
"""

import argparse
import dataclasses
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.processes import Result, run_peer
from rankmatch_jax import get_config
from rankmatch_jax.data.samples import Samples
from rankmatch_jax.diagnostics import active_learning, conformal, label_errors, learning_curves, ood
from rankmatch_jax.experiments.experiment import create_experiment
from rankmatch_jax.models.base import Model
from rankmatch_jax.models.batching import predict_dataset
from rankmatch_jax.training import runtime

SUITE = ("flickr", "lidc", "hc18", "elpv", "mall", "donkey")
SEED_COUNT, MAX_TEST_ROWS = 3, 400
AUDIT_ROW_COUNT, SWAPPED_LABEL_COUNT = 300, 15


class DiagnosticsBenchmark:
    """The fully labeled reference set of a data set, and a subsample of its test set."""

    def __init__(self, config: str, settings: dict[str, Any]) -> None:
        all_labels = {"data.num_labeled": None, "data.labeled_fraction": 1}
        experiment = create_experiment(
            get_config(config, settings | all_labels, recipe="quick"), Path(os.devnull, "x")
        )
        self.probe = experiment.learner.probe
        self.samples = experiment.samples[self.probe.select_reference_set(experiment.samples)]
        indices = experiment.split_assignment.get_indices("test")
        indices = np.random.default_rng(0).permutation(indices)[:MAX_TEST_ROWS]
        self.test_inputs = experiment.validated.make_inputs(experiment.manifest.input_spec)[indices]
        self.test_targets = experiment.validated.dataset.targets[indices]
        self.task = self.samples.task

    def shuffle_indices(self, seed: int) -> np.ndarray:
        return np.random.default_rng(seed).permutation(len(self.samples))

    def keep_labels(self, indices: np.ndarray) -> Samples:
        return self.samples.mask_labels(np.setdiff1d(self.samples.labeled, indices))

    def compute_test_error(self, indices: np.ndarray) -> float:
        predictions = predict_dataset(self.probe.fit(self.keep_labels(indices)), self.test_inputs)
        return float(self.task.compute_row_errors(self.test_targets, predictions).mean())

    def score_active_learning(self, seed: int) -> Result:
        """Compares active learning with random selection, on a random half of the samples."""
        candidates = self.shuffle_indices(seed)[: len(self.samples) // 2]
        unlabeled_samples = self.keep_labels(np.empty(0, int))
        selected = active_learning.simulate_active_learning(
            self.probe, unlabeled_samples, self.samples.targets, np.sort(candidates), 100
        )
        errors = {
            f"suggested_{count}": self.compute_test_error(selected[:count]) for count in (30, 100)
        }
        return errors | {
            f"random_{count}": self.compute_test_error(candidates[:count])
            for count in (30, 100, 200)
        }

    def score_intervals(self, seed: int, arrays: dict[str, np.ndarray]) -> Result:
        """Scores 90% intervals from 100 labels, and adds the peer's inputs to `arrays`."""
        samples = self.keep_labels(self.shuffle_indices(seed)[:100])
        model, indices = self.probe.fit(samples), samples.labeled
        predictions = learning_curves.compute_nested_cv_predictions(
            self.probe, samples, model.out_of_fold_predictions
        )
        calibration = conformal.calibrate_intervals(
            self.task, samples.targets[indices], predictions, samples.group_ids[indices]
        )
        low, high = calibration.predict_intervals(predict_dataset(model, self.test_inputs), 0.9)
        arrays |= {"x": predict_dataset(model, samples.inputs[indices], model.compute_embeddings)}
        arrays |= {"y": samples.targets[indices], "groups": samples.group_ids[indices]}
        arrays |= {
            "test_x": predict_dataset(model, self.test_inputs, model.compute_embeddings),
            "test_y": self.test_targets,
        }
        covered = (low <= self.test_targets) & (self.test_targets <= high)
        return {"coverage": covered.mean(), "width": (high - low).mean()}

    def score_audit(self, seed: int, arrays: dict[str, np.ndarray]) -> Result:
        """Returns the recall of k swapped labels among the k highest label-error scores."""
        selected = self.shuffle_indices(seed)[:AUDIT_ROW_COUNT]
        samples, indices = self.keep_labels(selected), np.sort(selected)
        targets = samples.targets.copy()
        swapped = selected[:SWAPPED_LABEL_COUNT]
        targets[swapped] = targets[np.roll(swapped, 1)]
        is_mislabeled = (targets != samples.targets).any(-1)[indices]
        model = self.probe.fit(dataclasses.replace(samples, targets=targets))
        scores = label_errors.compute_label_error_scores(
            self.task, targets[indices], model.out_of_fold_predictions, samples.vote_counts[indices]
        )
        arrays |= {
            "audit_x": predict_dataset(model, samples.inputs[indices], model.compute_embeddings)
        }
        arrays |= {"audit_y": targets[indices], "is_mislabeled": is_mislabeled}
        return {"found": is_mislabeled[np.argsort(-scores)[: is_mislabeled.sum()]].mean()}

    def score_ood_detection(self, model: Model, others: list["DiagnosticsBenchmark"]) -> float:
        """Returns the mean AUROC of the other data sets' test images against this one's."""
        indices = self.samples.subsample_indices(
            np.arange(len(self.samples)), ood.MAX_REFERENCE_COUNT
        )
        features = predict_dataset(model, self.samples.inputs[indices], model.compute_ood_features)
        detector = ood.fit_ood_detector(features, self.samples.group_ids[indices])
        inlier_scores, *outlier_scores = (
            detector.compute_ood_scores(predict_dataset(model, inputs, model.compute_ood_features))
            for inputs in [self.test_inputs, *(other.test_inputs for other in others)]
        )
        aurocs = [
            roc_auc_score([0] * len(inlier_scores) + [1] * len(scores), [*inlier_scores, *scores])
            for scores in outlier_scores
        ]
        return float(np.mean(aurocs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, help="the interpreter of the peers' environment")
    parser.add_argument("--data", default="data", type=Path)
    parser.add_argument("--only", default="", help="a regular expression that selects data sets")
    flags = parser.parse_args()
    runtime.configure_runtime()
    benchmarks = {
        n: DiagnosticsBenchmark("custom", {"data.file": flags.data / f"suite/{n}/table.csv"})
        for n in SUITE
    }
    benchmarks["raf"] = DiagnosticsBenchmark("raf", {"data.dir": flags.data / "raf_ml"})
    benchmarks["utkface"] = DiagnosticsBenchmark("utkface", {"data.dir": flags.data / "utkface"})
    for name in filter(re.compile(flags.only).search, benchmarks):
        benchmark, results = benchmarks[name], []
        for seed in range(SEED_COUNT):
            arrays: dict[str, Any] = {}
            result = benchmark.score_active_learning(seed)
            result |= benchmark.score_intervals(seed, arrays) | benchmark.score_audit(seed, arrays)
            with tempfile.NamedTemporaryFile(suffix=".npz") as file:
                np.savez(file.name, **arrays)
                peer = run_peer(flags.peer, "diagnostics", "score_peers", arrays_path=file.name)
            results.append(result | peer["scores"])
        means = {key: float(np.mean([result[key] for result in results])) for key in results[0]}
        model = benchmark.probe.fit(benchmark.keep_labels(benchmark.shuffle_indices(0)[:30]))
        means["auroc"] = benchmark.score_ood_detection(
            model, [s for s in benchmarks.values() if s is not benchmark]
        )
        print(json.dumps({"set": name} | {k: round(v, 4) for k, v in means.items()}), flush=True)


if __name__ == "__main__":
    main()

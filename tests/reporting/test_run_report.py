"""The elements of a run's report that show classes and several images."""

import numpy as np

from rankmatch_jax.reporting import figures, run_report


def test_confusion_table_many_classes_shows_most_frequent(monkeypatch):
    monkeypatch.setattr(run_report, "MAX_CONFUSION_CLASSES", 2)
    targets, predictions = np.eye(3)[[0, 0, 1, 2, 2, 2]], np.eye(3)[[0, 2, 1, 2, 2, 2]]
    table = run_report._build_confusion_table(["a", "b", "c"], targets, predictions)
    assert table.rows == [["True class", "a", "c"], ["a", "1", "1"], ["c", "0", "3"]]
    assert "2 most frequent of 3 classes" in table.caption


def test_concatenate_images_different_heights_pads_with_black():
    image = figures.concatenate_images([np.full((2, 1), 7), np.full((1, 2), 9)])
    assert image.tolist() == [[7, 9, 9], [7, 0, 0]]

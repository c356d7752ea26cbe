import numpy as np
import pandas as pd
import pytest

from rankmatch_jax import from_arrays, get_config, load, train
from rankmatch_jax.inference.prediction_table import build_prediction_table
from tests.helpers import make_toy_arrays


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_build_prediction_table_for_categorical_task_names_classes(tmp_path, task):
    x, y = make_toy_arrays("distribution", 120)
    names = np.array(["a", "b", "unfamiliar"])
    ticks = x[:, :3] > 0 if task == "multilabel" else y == y.max(-1, keepdims=True)
    data = from_arrays(x, pd.DataFrame(ticks.astype(int), columns=names), task=task)
    train(get_config("custom", recipe="quick"), tmp_path, data=data)
    model = load(tmp_path)
    predictions = model.predict_readable(model.read_inputs(x))
    header, *rows = build_prediction_table(model, predictions, coverage=0.9)
    assert header == ["id", *names, "prediction", "prediction_set", "unfamiliar_"]
    expected = [";".join(names[mask]) for mask in ticks]
    assert np.mean([row[4] == cell for row, cell in zip(rows, expected, strict=True)]) > 0.8
    assert all(set(row[4].split(";")) - {""} <= set(row[5].split(";")) for row in rows)
    assert build_prediction_table(model, predictions)[0] == header[:-2]

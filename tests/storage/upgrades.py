"""Assertions on the upgrade of a run directory to the current format."""

import itertools
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np

from rankmatch_jax import load
from rankmatch_jax.storage.run_directory import RunDirectory


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_format_3(run_directory):
    paths = [run_directory / "model.json", *run_directory.glob("checkpoints/[0-9]*/model.json")]
    assert len(paths) > 1
    assert {json.loads(path.read_text())["format_version"] for path in paths} == {3}


def _run_until_rename(upgrade, run, rename_count):
    """Runs `upgrade` for at most `rename_count` renames, and returns whether it completed."""
    counter, replace = itertools.count(), Path.replace

    def replace_or_interrupt(source, target):
        if next(counter) == rename_count:
            raise KeyboardInterrupt
        return replace(source, target)

    with mock.patch.object(Path, "replace", replace_or_interrupt):
        try:
            upgrade(run)
        except KeyboardInterrupt:
            return False
    return True


def assert_upgrade_is_interruptible(run_directory, upgrade, inputs):
    """Interrupts `upgrade` before each rename in turn, and checks predictions and train states."""
    expected, states = load(run_directory).predict(inputs), []
    for rename_count in itertools.count():
        path = shutil.copytree(run_directory, run_directory.with_name(f"copy{rename_count}"))
        is_complete = _run_until_rename(upgrade, RunDirectory(path), rename_count)
        np.testing.assert_array_equal(load(path).predict(inputs), expected)
        upgrade(RunDirectory(path))
        assert_format_3(path)
        states.append(next(RunDirectory(path).iterate_valid_checkpoints(with_state=True)).state)
        if is_complete:
            break
    assert len(states) > 2 and states[-1]["opt_state/adam/count"] == 10
    for state in states:
        np.testing.assert_equal(state, states[-1])

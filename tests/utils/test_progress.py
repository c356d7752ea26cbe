import itertools
import sys

import pytest
import tqdm.std

from rankmatch_jax.utils.progress import MAX_LOG_UPDATES, create_progress_bar


@pytest.fixture(autouse=True)
def _advance_clock_on_each_read(monkeypatch):
    clock = itertools.count(step=60)
    monkeypatch.setattr(tqdm.std, "time", lambda: next(clock))
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)


def test_progress_bar_in_log_file_writes_few_complete_lines(capsys):
    assert list(create_progress_bar("Decoding", 503, range(503))) == list(range(503))
    output = capsys.readouterr().err
    lines = output.splitlines()
    assert "\r" not in output and all(line.startswith("Decoding: ") for line in lines)
    assert 2 <= len(lines) <= MAX_LOG_UPDATES + 1 and "503/503" in lines[-1]


def test_progress_bar_in_log_file_closed_before_first_update_writes_one_line(capsys):
    with create_progress_bar("CLSS", 1000, initial=100) as progress_bar:
        progress_bar.update(60)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("CLSS: 160/1000")


def test_progress_bar_in_log_file_closed_after_an_update_does_not_repeat_it(capsys):
    with create_progress_bar("CLSS", 1000) as progress_bar:
        progress_bar.update(600)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("CLSS: 600/1000")


def test_progress_bar_in_terminal_updates_in_place(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    list(create_progress_bar("Decoding", 50, range(50)))
    assert capsys.readouterr().err.count("\r") > 20

"""Runs the snippets of the manual, and the notebooks."""

import importlib.util
import re
import shlex
import shutil

import nbclient
import nbformat
import PIL
import pytest

from tests.helpers import ROOT, unpack_tiny_model


def test_extending_page_snippets_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S)
    names = {"__name__": __name__}
    exec("\n".join(blocks), names)
    assert names["results"]["test"]["kl"] < 0.5 * names["results"]["constant"]["kl"]
    assert names["line_results"]["test"]["mae"] < 1e-4
    assert names["predictions"].sum(-1) == pytest.approx([1] * 3, abs=1e-5)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.stem)
def test_notebook_runs_from_top_to_bottom(tmp_path, monkeypatch, path):
    monkeypatch.setenv("RANKMATCH_SMALL", "1")
    monkeypatch.setenv("RANKMATCH_ENCODER", unpack_tiny_model(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    notebook = nbclient.execute(nbformat.read(path, 4), cwd=str(tmp_path))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert len(list(tmp_path.glob("runs/**/results.json"))) == 2


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.stem)
@pytest.mark.parametrize("cuda", ["cuda12", "cuda13"])
def test_install_cell_keeps_imported_pillow_and_cuda_plugin(monkeypatch, path, cuda):
    (cell,) = [cell.source for cell in nbformat.read(path, 4).cells if "%pip" in cell.source]
    namespace = {}
    with monkeypatch.context() as patch:
        patch.setattr(importlib.util, "find_spec", {f"jax_{cuda}_plugin": object()}.get)
        patch.setattr(shutil, "which", {"nvidia-smi": "/usr/bin/nvidia-smi"}.get)
        exec(re.sub(r"%pip (.*)", r'command = f"\1"', cell), namespace)
    arguments = shlex.split(namespace["command"])
    assert f"pillow=={PIL.__version__}" in arguments
    assert [argument for argument in arguments if "cuda" in argument] == [f"jax[{cuda}]"]

import importlib
import os
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest

from rankmatch_jax import UserError
from rankmatch_jax.__main__ import COMMANDS, main
from rankmatch_jax.config import schema
from tests.helpers import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_help_and_version_import_no_array_library():
    script = """
import contextlib, sys
from rankmatch_jax.__main__ import COMMANDS, main
for arguments in [["--help"], ["--version"], *([name, "--help"] for name in COMMANDS)]:
    with contextlib.suppress(SystemExit):
        main(arguments)
assert not {"jax", "numpy"} & set(sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert f"rankmatch {metadata.version(PROJECT['name'])}\n" in output
    assert all(f"usage: rankmatch {name} " in output for name in COMMANDS)


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"]])
def test_help_lists_every_key_with_type_default_and_meaning(arguments, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(arguments)
    output = " ".join(capsys.readouterr().out.split())
    assert all(f" {key} (" in output for key in schema.KEYS)
    assert f"seed (int; default: 1) {schema.KEYS['seed'].description}" in output
    assert all(f" {name} " in output for name in ("quick", "fixmatch", "resnet18", "utkface"))


@pytest.mark.parametrize("name", COMMANDS)
def test_main_passes_flags_to_module_of_command(name, monkeypatch):
    calls = []
    module = importlib.import_module(f"rankmatch_jax.{name.replace('train', 'main')}")
    monkeypatch.setattr(module, "main", calls.append)
    main([name, "--workdir=run", "--version"])
    assert calls == [["--workdir=run", "--version"]]


def test_main_unknown_or_missing_command_names_the_choices(capsys):
    with pytest.raises(UserError, match="Did you mean 'train'"):
        main(["trian"])
    for arguments in ([], ["--workdir=run", "train"]):
        with pytest.raises(SystemExit, match="2"):
            main(arguments)
        assert "expected a command as the first argument: train" in capsys.readouterr().err


def test_console_script_imports_plugins_from_current_directory(tmp_path):
    (tmp_path / "my_plugin.py").write_text("NAME = 'loaded'")
    module, _, function = PROJECT["scripts"]["rankmatch"].partition(":")
    script = f"import {module}; {module}.{function}(); import my_plugin; print(my_plugin.NAME)"
    output = subprocess.check_output(
        [sys.executable, "-P", "-c", script, "--version"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        text=True,
    )
    assert output.endswith("loaded\n")

"""Checks that imports are acyclic and have no side effects."""

import ast
import collections
import graphlib
import subprocess
import sys

import pytest

from rankmatch_jax import train
from tests.helpers import ROOT, make_toy_config, make_toy_dataset

PACKAGE = ROOT / "rankmatch_jax"


def is_module(parts):
    path = PACKAGE.joinpath(*parts)
    return path.exists() or path.with_suffix(".py").exists()


def iterate_imports():
    """Yields (importer, imported) pairs of the package's modules, each as a tuple of names."""
    for file in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            for alias in node.names:
                package, *parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(
                    "."
                )
                while parts and not is_module(parts):
                    parts.pop()
                if package == PACKAGE.name and parts:
                    yield file.relative_to(PACKAGE).with_suffix("").parts, tuple(parts)


def sort_topologically(pairs):
    """Sorts sibling modules and subpackages by their imports. Raises `CycleError` on a cycle."""
    graph = collections.defaultdict(set)
    for importer, imported in pairs:
        for depth, (a, b) in enumerate(zip(importer, imported, strict=False), 1):
            if a != b:
                graph[importer[:depth]].add(imported[:depth])
                break
    return list(graphlib.TopologicalSorter(graph).static_order())


def test_import_graph_is_acyclic_and_layered():
    pairs = list(iterate_imports())
    order = sort_topologically(pairs)
    layers = [
        "losses",
        "methods",
        "training",
        "learners",
        "config",
        "experiments",
        "reporting",
        "main",
    ]
    assert sorted(layers, key=lambda name: order.index((name,))) == layers
    with pytest.raises(graphlib.CycleError):
        sort_topologically([*pairs, (("data", "splits"), ("config", "schema"))])


def test_load_leaves_jax_config_and_environment_unchanged(tmp_path):
    train(make_toy_config({"train.steps": 2}), tmp_path, data=make_toy_dataset("regression"))
    script = f"""
import jax, os, rankmatch_jax
before = dict(jax.config.values), dict(os.environ)
rankmatch_jax.load({str(tmp_path)!r}).predict([[0] * 6])
assert all(jax.config.values[key] == value for key, value in before[0].items())
assert before[1] == dict(os.environ)
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)

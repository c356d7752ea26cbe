"""Benchmarks this library against reference implementations, and updates results.json.

python -m benchmarks.compare --peer=PYTHON --data=DIRECTORY [--automl=PYTHON] [--only=REGEX]

DIRECTORY contains pde, features and suite. Rows that are not selected keep their values.
"""

import argparse
import itertools
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks.comparisons import Comparisons
from benchmarks.network_benchmarks import NETWORK_BENCHMARKS
from benchmarks.processes import ROOT, Result
from rankmatch_jax.networks.cpu_kernels import cpu_ops
from rankmatch_jax.training.runtime import has_nvidia_gpu

SOLVER_NAMES = ("bfgs", "knn", "df_ldl", "ldl_lrr", "ldl_scl", "sldlf")
_VERSIONS_SCRIPT = """import importlib.metadata as m, json
names = "jax flax optax torch transformers onnxruntime python-ldl pillow scipy".split()
names += ["autogluon.multimodal"]
print(json.dumps({d.name: d.version for d in m.distributions() if d.name.lower() in names}))"""


def list_benchmarks(has_gpu: bool) -> dict[str, tuple[object, Callable[[Comparisons], Result]]]:
    """Returns the target speedup and the comparison function of each benchmark, by title."""
    goal = 2 if has_gpu else 1
    benchmarks: dict[str, tuple[object, Callable[[Comparisons], Result]]] = {
        "RankMatch's loss on one batch": ("equal", Comparisons.compare_loss),
        **{
            title: (goal, partial(Comparisons.compare_network, benchmark=benchmark))
            for title, benchmark in NETWORK_BENCHMARKS.items()
        },
        "predict with the default model": (1, Comparisons.compare_default_prediction),
        "predict with compact": (15, Comparisons.compare_compact_prediction),
        "Large JPEG files, extraction": (
            2,
            partial(Comparisons.compare_loading, is_prediction=False),
        ),
        "Large JPEG files, predict": (2, partial(Comparisons.compare_loading, is_prediction=True)),
        "Augmentation alone, 224 px": (2, Comparisons.compare_augmentation),
        "CLSS on the PDE, ten runs": (10, Comparisons.compare_clss),
    }
    for baseline, names in (("fine-tuning", ("flickr", "mall")), ("AutoGluon", ("hc18", "mall"))):
        for name in names:
            measure = partial(
                Comparisons.compare_time_to_error, dataset_name=name, baseline=baseline
            )
            benchmarks[f"To {baseline}'s error on {name}"] = (
                20 if baseline == "AutoGluon" else 10,
                measure,
            )
    if has_gpu:
        return benchmarks | {"Sweep of 12 runs": (3, Comparisons.compare_sweep)}
    for backbone in ("resnet18", "siglip2_base"):
        measure = partial(Comparisons.compare_quantization, backbone=backbone)
        benchmarks[f"export --quantize, {backbone}"] = 2, measure
    for name, method in itertools.product(("SBU_3DFE", "Movie"), SOLVER_NAMES):
        benchmarks[f"{method} on {name}"] = (
            2,
            partial(Comparisons.compare_solver, dataset_name=name, method=method),
        )
    return benchmarks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="the interpreter of the peers' environment")
    parser.add_argument("--automl", help="AutoGluon's interpreter; if unset, its rows are skipped")
    parser.add_argument("--data", default="data", type=Path)
    parser.add_argument("--only", default="", help="a regular expression that selects benchmarks")
    parser.add_argument("--list", action="store_true", help="list the selected benchmarks and exit")
    parser.add_argument("--rounds", default=3, type=int)
    parser.add_argument("--weights", help="a file of ResNet-18's weights in timm's layout")
    parser.add_argument("--output", default=ROOT / "benchmarks/results.json", type=Path)
    flags = parser.parse_args()

    has_gpu = has_nvidia_gpu() and os.environ.get("JAX_PLATFORMS") != "cpu"
    selected = {
        title: row
        for title, row in list_benchmarks(has_gpu).items()
        if re.search(flags.only, title)
    }
    if not selected:
        parser.error(f"--only={flags.only} matches none of: {'; '.join(list_benchmarks(has_gpu))}")
    if flags.list:
        print(*selected, sep="\n")
        return
    if not flags.peer:
        parser.error("--peer is required")
    device = "gpu" if has_gpu else "cpu with bfloat16" if cpu_ops.has_bfloat16() else "cpu"
    results = json.loads(flags.output.read_text()) if flags.output.exists() else {"rows": []}
    rows = {
        (device_type, title): {"work": title, "device": device_type, "goal": goal, "ratio": None}
        for device_type in ("cpu with bfloat16", "cpu", "gpu")
        for title, (goal, _) in list_benchmarks(device_type == "gpu").items()
    }
    for row in results["rows"]:
        if (row["device"], row["work"]) in rows:
            rows[row["device"], row["work"]] = row
    processor = (
        "".join(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1])
        or platform.machine()
    )
    hardware = {"processor": processor, "cores": len(os.sched_getaffinity(0))}
    if has_gpu:
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        hardware["gpu"] = subprocess.check_output(query, text=True).splitlines()[0]
    interpreters = {"ours": sys.executable, "peer": flags.peer, "automl": flags.automl}
    versions = {
        implementation: json.loads(subprocess.check_output([python, "-c", _VERSIONS_SCRIPT]))
        for implementation, python in interpreters.items()
        if python
    }
    results.setdefault("hardware", {})[device] = hardware
    results.setdefault("versions", {}).setdefault(device, {}).update(versions)

    with tempfile.TemporaryDirectory() as scratch:
        weights = os.path.abspath(
            flags.weights or hf_hub_download("timm/resnet18.tv_in1k", "model.safetensors")
        )
        comparisons = Comparisons(
            peer_python=flags.peer,
            automl_python=flags.automl,
            data_directory=flags.data.absolute(),
            weights_path=weights,
            round_count=flags.rounds,
            has_gpu=has_gpu,
            scratch_directory=Path(scratch),
        )
        for title, (goal, measure) in selected.items():
            if "AutoGluon" in title and not flags.automl:
                print(f"{title}: skipped, since it needs --automl.", file=sys.stderr)
                continue
            metadata = {"work": title, "device": device, "goal": goal}
            metadata |= {"cores": hardware["cores"], "rounds": flags.rounds}
            row = rows[device, title] = metadata | measure(comparisons)
            print(json.dumps(row), flush=True)
            text = json.dumps(results | {"rows": [*rows.values()]}, indent=1)
            flags.output.write_text(text + "\n")


if __name__ == "__main__":
    main()

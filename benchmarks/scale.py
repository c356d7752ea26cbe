"""Measures the time and peak memory of each command on generated images and tables.

python -m benchmarks.scale --images=300 --rows=200000
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.processes import Command, run_command, run_process


def write_images(directory: Path, count: int) -> tuple[Path, Path]:
    """Writes random images, 10% or at least 100 with votes. Returns the table and one image."""
    rng, lines = np.random.default_rng(0), ["image,red,green,blue"]
    for index in range(count):
        name = f"{index // 1000}/{index}.jpg"
        pixels = rng.integers(1, 256, (4, 4, 3), np.uint8)
        (directory / name).parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).resize((64, 64), Image.Resampling.NEAREST).save(directory / name)
        votes = pixels.sum((0, 1)) if index < max(count // 10, 100) else [""] * 3
        lines.append(",".join([name, *map(str, votes)]))
    (directory / "votes.csv").write_text("\n".join(lines))
    return directory / "votes.csv", directory / "0/0.jpg"


def write_rows(directory: Path, count: int) -> tuple[Path, Path]:
    """Writes 20 features and a target, labeled in 10% of rows. Returns it and a one-row table."""
    x = np.random.default_rng(0).normal(size=(count, 21))
    y = np.sin(x[:, 0]) + x[:, 1] * x[:, 2] + 0.3 * x[:, 20]
    lines = [",".join([*(f"feature_{column}" for column in range(20)), "target"])]
    for index, (row, target) in enumerate(zip(x[:, :20].round(4), y, strict=True)):
        lines.append(",".join([*map(str, row), "" if index % 10 else f"{target:.4f}"]))
    for name, file_lines in (("rows.csv", lines), ("row.csv", lines[:2])):
        (directory / name).write_text("\n".join(file_lines))
    return directory / "rows.csv", directory / "row.csv"


def time_commands(table: Path, sample_path: Path, recipe: str) -> None:
    """Runs the commands in their typical order, starting from an empty cache."""
    with tempfile.TemporaryDirectory() as scratch:
        workdir = f"--workdir={scratch}/run"
        config_flag = f"--config=custom:data.file={table},recipe={recipe}"
        config_flag += (
            ",data.targets=target" if sample_path.suffix == ".csv" else ",data.task=distribution"
        )
        script = "import sys, rankmatch_jax as r; r.load(sys.argv[1]).predict(sys.argv[2])"
        commands = {
            "main --dry_run": ("main", config_flag, workdir, "--dry_run"),
            "main": ("main", config_flag, workdir),
            "evaluate": ("evaluate", workdir),
            "suggest": ("suggest", workdir, "--count=50", f"--output={scratch}/next.csv"),
            "audit": ("audit", workdir, f"--output={scratch}/audit.csv"),
            "report": ("report", workdir),
            "predict, all": ("predict", workdir, f"--input={table}", f"--output={scratch}/all.csv"),
            "predict, one": (
                "predict",
                workdir,
                f"--input={sample_path}",
                f"--output={scratch}/one.csv",
            ),
            "Python, one": (),
            "export": ("export", workdir, f"--output={scratch}/export"),
        }
        for title, arguments in commands.items():
            python = [sys.executable, "-c", script, f"{scratch}/run", sample_path]
            cache = f"{scratch}/cache"
            result = (
                run_command(*arguments, RANKMATCH_CACHE=cache)
                if arguments
                else run_process(Command(python, {"RANKMATCH_CACHE": cache}))
            )
            measurements = {
                "seconds": round(result["seconds"][0], 1),
                "peak_mb": round(result["peak_mb"]),
            }
            print(json.dumps({"table": table.name, "work": title} | measurements), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=0)
    parser.add_argument("--rows", type=int, default=0)
    parser.add_argument("--recipe", default="quick")
    flags = parser.parse_args()
    for write, count in ((write_images, flags.images), (write_rows, flags.rows)):
        if count:
            with tempfile.TemporaryDirectory() as data:
                time_commands(*write(Path(data), count), flags.recipe)


if __name__ == "__main__":
    main()

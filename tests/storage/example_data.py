"""The generated data on which the stored example runs were trained. Never change it."""

import shutil
from pathlib import Path

import numpy as np
from PIL import Image

TINY_MODELS = Path(__file__).parents[1] / "networks/tiny_models.zip"


def write_example_data(directory):
    """Writes the tables, images and tiny encoders that the runs of formats 2 and 3 name."""
    rng = np.random.default_rng(0)
    shutil.unpack_archive(TINY_MODELS, directory / "tiny")
    shades = rng.integers(2, 200, 140)
    for name in ("photos", "scans"):
        (directory / name).mkdir()
    for index, shade in enumerate(shades):
        pixels = 0.1 * rng.integers(0, 256, (12, 12, 3)) + 0.9 * np.array([shade, 90, 255 - shade])
        Image.fromarray(pixels.astype(np.uint8)).save(directory / f"photos/{index}.png")
    for index, shade in enumerate(shades[:30]):
        pixels = rng.integers(0, 300, (8, 8)) + 10 * shade
        Image.fromarray(pixels.astype(np.uint16)).save(directory / f"scans/{index}.png")
    for name, count in (("photos", 140), ("scans", 30)):
        lines = [f"{name}/{index}.png,{shade}" for index, shade in enumerate(shades[:count])]
        (directory / f"{name}.csv").write_text("\n".join(["image,shade", *lines]) + "\n")

    features = rng.normal(size=(120, 3)).round(3)
    powers = np.exp(1.5 * features)
    distributions = powers / powers.sum(-1, keepdims=True)
    np.savez(directory / "features.npz", features=features, labels=distributions)
    lines = ["id,patient,site,a,b,c,x,y,z"]
    for index, row in enumerate(features):
        votes = rng.multinomial(20, distributions[index])
        cells = [f"row{index}", f"p{index // 3}", ("north", "south")[index % 2], *row, *votes]
        lines.append(",".join(map(str, cells)))
    (directory / "votes.csv").write_text("\n".join(lines) + "\n")


def write_format_3_tables(directory):
    """Adds the table of two views, metadata and a class that a run in `format_3.zip` names."""
    shades = np.loadtxt(directory / "photos.csv", delimiter=",", skiprows=1, usecols=1)
    lines = ["front,side,site,tone"]
    for index, shade in enumerate(shades[:50]):
        side = f"photos/{index + 50}.png" if index % 4 else ""
        site, tone = ("north", "south")[index % 2], ("blue", "gray", "red")[int(shade // 67)]
        lines.append(f"photos/{index}.png,{side},{site},{tone}")
    (directory / "views.csv").write_text("\n".join(lines) + "\n")

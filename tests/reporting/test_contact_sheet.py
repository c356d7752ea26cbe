import base64
import io
import shutil

import numpy as np
import pytest
from PIL import Image

from rankmatch_jax import UserError, suggest
from rankmatch_jax.data.config import DataConfig
from rankmatch_jax.data.decoding.input_spec import ImageSpec, VolumeSpec
from rankmatch_jax.data.readers.custom import read_custom
from rankmatch_jax.data.samples import Inputs
from rankmatch_jax.experiments import labeling
from rankmatch_jax.reporting.previews import encode_previews
from rankmatch_jax.tasks import MULTILABEL
from rankmatch_jax.utils.files import read_csv, write_csv
from tests.helpers import format_flags, save_image, unpack_tiny_model

MARKUP = "<img src=x onerror=alert(1)>" + "_long_name" * 8
SETTINGS = {
    "data.image_column": "front,side",
    "data.feature_columns": "<b>site,weight",
    "data.task": "classification",
    "data.targets": "animal",
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Selects all six unlabeled samples of a table with two images and metadata."""
    directory = tmp_path_factory.mktemp("contact_sheet")
    rows = [["front", "side", "<b>site", "weight", "animal"]]
    for row in range(18):
        front, side = f"front/{row}{MARKUP}.png", f"side/{row}.png" if row % 3 else ""
        for seed, name in enumerate(filter(None, (front, side))):
            save_image(directory / name, 2 * row + seed)
        label = ("cat", "dog")[row % 2] if row < 12 else ""
        rows.append([front, side, (MARKUP, "b", "b", "")[row % 4], row / 2, label])
    write_csv(directory / "labels.csv", rows)
    flags = format_flags(SETTINGS | {"model.teacher": unpack_tiny_model(directory)})
    suggest.main(
        [f"--input={directory / 'labels.csv'}", f"--output={directory / 'next.csv'}", *flags]
    )
    return directory


def test_suggest_named_inputs_table_repeats_the_rows_and_reads_back(directory):
    header, *rows = read_csv(directory / "next.csv")
    expected = read_csv(directory / "labels.csv")
    assert header == expected[0] and sorted(rows) == sorted(expected[13:])
    write_csv(directory / "filled.csv", [*expected[:13], *([*row[:-1], "cat"] for row in rows)])
    config = DataConfig(
        file=str(directory / "filled.csv"),
        image_column="front,side",
        feature_columns=("<b>site", "weight"),
        task="classification",
    )
    dataset = read_custom(config)
    assert not dataset.issues and dataset.targets.sum(0).tolist() == [12, 6]


def test_build_suggestion_table_unfilled_multilabel_row_stays_unlabeled(directory):
    images = {"image": ["side/4.png"]}
    columns = labeling.SampleColumns(ids={}, images=images, features={}, groups={})
    schema = labeling.TargetSchema(task=MULTILABEL, names=("a", "b"), columns=("tags",))
    rows = labeling.build_suggestion_table(columns, schema)
    write_csv(directory / "tags.csv", [*rows, ["side/1.png", "a;b"], ["side/2.png", ""]])
    dataset = read_custom(DataConfig(file=str(directory / "tags.csv"), task="multilabel"))
    np.testing.assert_array_equal(dataset.targets, [[np.nan, np.nan], [1, 1], [0, 0]])


def test_contact_sheet_in_browser_is_responsive_and_shows_names_as_text(directory):
    if not (browser_file := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    url = (directory / "next.html").as_uri()
    expected_paths = [path for row in read_csv(directory / "next.csv")[1:] for path in row[:2]]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser_file).new_page(offline=True)
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url)
        assert requests == [url] and page.locator(".path").all_inner_texts() == expected_paths
        assert f"<b>site: {MARKUP}" in page.inner_text("body")
        for width in (1366, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            sizes = page.evaluate("[...document.images].map(i => [i.naturalWidth, i.width])")
            assert len(sizes) == sum(map(bool, expected_paths)) and np.min(sizes) > 100


def test_suggest_users_page_beside_output_is_kept(directory):
    (directory / "notes.html").write_text("mine")
    with pytest.raises(UserError, match="notes.html exists"):
        suggest.main([f"--input={directory / 'side'}", f"--output={directory / 'notes.csv'}"])
    assert (directory / "notes.html").read_text() == "mine"
    assert not (directory / "notes.csv").exists()


def decode_preview(source, input_spec):
    (url,) = encode_previews(Inputs.from_values([source], input_spec), 32)
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("L"))


def test_encode_previews_keeps_aspect_ratio_and_shows_three_slices():
    pixels = decode_preview(np.full((10, 40, 3), 255, np.uint8), ImageSpec())
    assert (pixels > 200).sum(0).tolist() == [8] * 32
    spec = VolumeSpec(field_of_view_mm=(8, 16, 4))
    assert decode_preview(np.full((8, 16, 4, 1), 255, np.uint8), spec).shape == (32, 32 + 16 + 16)

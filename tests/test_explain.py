import html
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from rankmatch_jax import UserError, explain, get_config, load, train
from rankmatch_jax.diagnostics.attribution import compute_attribution
from rankmatch_jax.experiments import labeling
from rankmatch_jax.experiments.explanation import Explainer, SpatialExplanation
from rankmatch_jax.reporting.elements import format_number
from rankmatch_jax.reporting.heatmaps import build_evidence_elements, draw_views
from rankmatch_jax.training import runtime
from tests.helpers import make_toy_arrays, unpack_tiny_model

MARKUP = "<img src=x onerror=alert(1)>"
TARGET_REGION = np.s_[:16, 24:]  # The upper right quadrant.
NEW_NAMES = (f"{MARKUP}{'long' * 20}.png", "second.png", "third.png")


@pytest.fixture(autouse=True)
def _keep_process_config(monkeypatch):
    monkeypatch.setattr(runtime, "configure_runtime", lambda: None)


def save_sample(path, seed, brightness):
    """Writes a wide image of noise, with a rectangle of `brightness` inside `TARGET_REGION`."""
    pixels = np.random.default_rng(seed).integers(20, 60, (32, 48, 3), np.uint8)
    pixels[2:14, 27:45] = brightness
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(pixels).save(path)


def train_run(directory, table, settings=None, **overrides):
    pd.DataFrame(table).to_csv(directory / "table.csv", index=False)
    settings = {"data.file": directory / "table.csv"} | (settings or {})
    train(get_config("custom", settings, **overrides), directory / "run")
    return directory / "run"


def run_explain(run, inputs, output, *flags):
    explain.main([f"--workdir={run}", f"--input={inputs}", f"--output={output}", *flags])
    return (output / "index.html").read_text()


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Holds labeled images, the probe `run` on them, and the directory `new` of further images."""
    directory = tmp_path_factory.mktemp("explain")
    brightness = np.linspace(60, 250, 60).round()
    for index, value in enumerate(brightness):
        save_sample(directory / f"labeled/{index}.png", index, value)
    for index, name in enumerate(NEW_NAMES):
        save_sample(directory / "new" / name, 100 + index, 240 - 50 * index)
    table = {"image": [f"labeled/{index}.png" for index in range(60)], MARKUP: brightness}
    train_run(directory, table, {"model.teacher": unpack_tiny_model(directory)}, recipe="quick")
    return directory


@pytest.fixture(scope="module")
def output(directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime, "configure_runtime", lambda: None)
        run_explain(directory / "run", directory / "new", directory / "output")
    return directory / "output"


def test_explain_with_target_in_known_region_attributes_most_there(output):
    with np.load(output / "heatmaps.npz") as heatmaps:
        assert [name.rpartition("/")[2] for name in heatmaps] == sorted(NEW_NAMES)
        for heatmap in heatmaps.values():
            assert heatmap.shape == (32, 48) and heatmap.sum() == pytest.approx(1, abs=1e-4)
            assert heatmap[TARGET_REGION].sum() > 0.6


def test_explain_page_shows_prediction_interval_and_labels_near_it(directory, output):
    predictor, page = load(directory / "run"), (output / "index.html").read_text()
    prediction = predictor.predict([directory / "new" / NEW_NAMES[0]])
    lower, upper = (format_number(x.item()) for x in predictor.intervals(prediction))
    section = page.split("<section>")[1]
    assert f"<td>{format_number(prediction.item())}</td><td>{lower} to {upper}</td>" in section
    pairs = re.findall(r"labeled/(\d+)\.png</div><div>[^<]*: ([\d.]+)<", page)
    indices, labels = np.array(pairs, float).T
    mean_labels = labels.reshape(len(NEW_NAMES), 4).mean(1)
    assert mean_labels[0] > 190 > mean_labels[2]  # The inputs have brightness 240 and 140.
    np.testing.assert_allclose(labels, np.linspace(60, 250, 60).round()[indices.astype(int)])


def test_explain_page_in_browser_is_self_contained_and_shows_names_as_text(output, tmp_path):
    if not (browser_file := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    url, events = f"file://{shutil.copy(output / 'index.html', tmp_path)}", []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser_file).new_page(offline=True)
        page.on("request", lambda request: events.append(request.url))
        page.on("dialog", lambda dialog: events.append(dialog.message) or dialog.dismiss())
        page.goto(url)
        widths = page.eval_on_selector_all("img", "images => images.map(i => i.naturalWidth)")
        assert len(widths) == len(NEW_NAMES) * (2 + 4) and min(widths) > 0
        for width in (1366, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert NEW_NAMES[0] in page.locator("h2").first.inner_text()
        assert MARKUP in page.locator("table.prediction").first.inner_text()
        assert events == [url]


def test_build_evidence_elements_draws_heat_over_known_region(directory):
    predictor = load(directory / "run")
    context = labeling.create_context_from_run(predictor.run)
    dataset = context.validated.dataset
    (gallery,) = build_evidence_elements(predictor, context, dataset.ids, dataset.targets)
    assert [tile.name for tile in gallery.tiles[::2]] == [dataset.ids[i] for i in (3, 30, 57)]
    overlay = gallery.tiles[-1].image.astype(int)
    heat, (height, width) = overlay[..., 0] - overlay[..., 2], overlay.shape[:2]
    assert heat[: height // 2, width // 2 :].sum() > 0.6 * heat.sum()


@pytest.mark.parametrize("name", ["index.html", "heatmaps.npz"])
def test_explain_with_user_file_in_output_keeps_it(directory, tmp_path, name):
    arguments = directory / "run", directory / "new", tmp_path, "--limit=1"
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match="--overwrite"):
        run_explain(*arguments)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    page = run_explain(*arguments, "--overwrite")
    assert page.count("<section>") == 1 and run_explain(*arguments) == page


def test_explain_with_unreadable_input_explains_others_and_raises(directory, tmp_path):
    save_sample(tmp_path / "new/valid.png", 0, 200)
    (tmp_path / "new/broken.png").write_text("text")
    with pytest.raises(UserError, match=r"broken\.png"):
        run_explain(directory / "run", tmp_path / "new", tmp_path / "output")
    with np.load(tmp_path / "output/heatmaps.npz") as heatmaps:
        assert [name.rpartition("/")[2] for name in heatmaps] == ["valid.png"]


@pytest.mark.parametrize("flag", ["--limit=0", "--regions=3", "--coverage=90.0"])
def test_explain_with_invalid_flag_names_it(tmp_path, flag):
    with pytest.raises(UserError, match=f"{flag} is invalid"):
        run_explain(tmp_path, tmp_path, tmp_path, flag)


def test_explain_with_two_images_and_metadata_attributes_each_input(directory, tmp_path):
    brightness, is_large = np.linspace(60, 250, 60).round(), np.arange(60) % 3 == 0
    paths = [str(directory / f"labeled/{index}.png") for index in range(60)]
    table = {
        "front": paths,
        "side": [None if index % 4 == 3 else paths[index * 7 % 60] for index in range(60)],
        "size": np.where(is_large, MARKUP, "small"),
        "noise": np.random.default_rng(0).normal(size=60),
        "value": brightness + 150 * is_large,
    }
    settings = {
        "model.teacher": str(directory / "tiny/siglip"),
        "data.image_column": "front,side",
        "data.feature_columns": "size,noise",
        "data.group_column": "none",
    }
    run = train_run(tmp_path, table, settings, recipe="quick")
    pd.DataFrame(table).iloc[[54, 55]].to_csv(tmp_path / "new.csv", index=False)
    page = run_explain(run, tmp_path / "new.csv", tmp_path / "output")
    with np.load(tmp_path / "output/heatmaps.npz") as heatmaps:
        assert [name.rpartition("/")[2] for name in heatmaps] == ["front", "side", "front"]
        assert next(iter(heatmaps.values()))[TARGET_REGION].sum() > 0.6
    first_row = re.search(r"Contribution</th></tr>\s*<tr>(.*?)<div", page)[1]
    name, value, change = re.findall(r"<td>([^<]*)", first_row)
    assert (name, value) == ("size", html.escape(MARKUP)) and float(change) > 50


def test_attribute_columns_with_linear_target_recovers_its_terms(tmp_path):
    x, y = make_toy_arrays("regression")
    table = {f"x{index}": column for index, column in enumerate(x.T)} | {"y": y[:, 0]}
    run = train_run(tmp_path, table, {"data.targets": "y"}, recipe="quick")
    contributions = Explainer(load(run)).attribute_columns({"": np.array([1, -1, 1, 1, 1, np.nan])})
    assert [c.value for c in contributions] == [1, -1, 1, 1, 1, None]
    expected = [10 * (1 - x[:, 0].mean()), 3 * (-1 - x[:, 1].mean()), 0, 0, 0, 0]
    np.testing.assert_allclose([c.change[0] for c in contributions], expected, atol=0.7)


@pytest.mark.parametrize(
    ("task", "overrides", "expected"),
    [
        ("classification", {"recipe": "quick"}, "In the 90% set"),
        ("multilabel", {"recipe": "quick"}, "The labeled samples that weigh most"),
        ("distribution", {"method": "knn"}, "The most similar labeled samples"),
    ],
)
def test_explain_with_other_tasks_and_models_ranks_informative_column_first(
    tmp_path, task, overrides, expected
):
    x = np.random.default_rng(0).normal(size=(120, 3))
    x[0], is_high = (0, 1.5, 0), x[:, 1] > 0.5
    is_high[0] = True
    table = {"a": x[:, 0], "b": x[:, 1], "c": x[:, 2], "high": is_high * 1, "low": 1 - is_high}
    settings = {"data.task": task, "data.targets": "high,low"}
    run = train_run(tmp_path, table, settings, **overrides)
    shutil.copy(tmp_path / "table.csv", tmp_path / "new.csv")
    page = run_explain(run, tmp_path / "new.csv", tmp_path / "output", "--limit=1")
    assert expected in page and page.count('class="neighbor"') == 4
    assert re.search(r"contributions to high</h3>.*?<td>(\w+)</td>", page, re.S)[1] == "b"
    (tmp_path / "table.csv").unlink()
    page = run_explain(run, tmp_path / "new.csv", tmp_path / "output", "--limit=1")
    assert "weigh most are omitted" in page and "contributions to high" in page


def test_draw_views_with_volume_slices_through_peak():
    pixels = np.zeros((16, 12, 16, 1), np.uint8)
    pixels[12:, :3, 4:8] = 255
    result = compute_attribution(lambda inputs: np.array([[x.mean()] for x in inputs]), pixels)
    views = draw_views(SpatialExplanation(pixels=pixels, attribution=result))
    assert [overlay.shape[:2] for _, overlay in views] == [(384, 288), (384, 384), (288, 384)]
    for input_image, overlay in views:
        heat = overlay[..., 0].astype(int) - overlay[..., 2]
        assert heat[input_image > 127].sum() > 0.6 * heat.sum() > 0

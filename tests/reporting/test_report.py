import re
import shutil
import subprocess

import numpy as np
import pytest
from scipy import stats

from rankmatch_jax import UserError, from_arrays, get_config, train
from rankmatch_jax.config.loading import unflatten_config
from rankmatch_jax.reporting.elements import Table, format_number
from rankmatch_jax.reporting.page import write_report
from rankmatch_jax.utils.files import read_csv, write_json
from tests.helpers import (
    SMALL_CNN,
    build_learner,
    make_toy_config,
    save_image,
    unpack_tiny_model,
    write_photo_table,
    write_toy_file,
)

MARKUP = "=<img src=x onerror=alert(1)>$\\a$"


def write_fake_run(directory, kl, **settings):
    config = unflatten_config(build_learner(get_config("raf", settings))[1])
    labeled = round(1000 * config.data.labeled_fraction)
    results = {"test": {"kl": kl, "cosine": 1 - kl}, "constant": {"kl": 0.9, "cosine": 0.1}}
    directory = directory / str(len(list(directory.iterdir())))
    write_json(directory / "config.json", config.to_dict())
    write_json(
        directory / "results.json",
        results | {"counts": {"labeled": labeled, "unlabeled": 1000 - labeled}},
    )


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sweep")
    for seed, baseline_kl, gain in zip((1, 2, 3), (0.5, 0.6, 0.7), (0.04, 0.05, 0.06), strict=True):
        for fraction in (0.1, 0.4):
            shared = {"seed": seed, "data.labeled_fraction": fraction}
            write_fake_run(directory, baseline_kl, method="supervised", **shared)
            for threshold, kl in ((0.2, baseline_kl - gain), (0.3, 0.6)):
                write_fake_run(directory, kl, **shared, **{"rankmatch.threshold": threshold})
    write_report(directory)
    return directory


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    table = write_photo_table(directory)
    table.write_text(table.read_text().replace("red", MARKUP))
    settings = SMALL_CNN | {
        "data.file": table,
        "data.targets": [MARKUP, "green", "blue"],
        "train.steps": 10,
        "model.teacher": unpack_tiny_model(directory),
        "data.dir": directory / "photos",
    }
    for row in range(10):
        save_image(directory / "photos" / f"<b>{'a long name ' * 6}{row}.png", 100 + row)
    train(get_config("custom", settings), directory / "run")
    write_report(directory / "run")
    return directory / "run"


def test_sweep_report_three_seeds_has_scores_and_paired_differences(sweep):
    def read_table(name):
        return {
            label: cells
            for label, *cells in read_csv(sweep / f"report/raf_default_recipe_{name}.csv")
        }

    assert read_table("kl")["supervised"][0] == "0.600 ± 0.100"
    assert read_table("kl")["constant"][0] == "0.900 ± 0.000"
    assert read_table("cosine")["rankmatch threshold=0.2"][3] == "0.8375†"
    low, high = stats.ttest_rel([0.46, 0.55, 0.64], [0.5, 0.6, 0.7]).confidence_interval()
    expected = f"-0.050 ({low:.3f} to {high:.3f}): lower".replace("-", "−")
    assert read_table("difference")["rankmatch threshold=0.2"][0] == expected
    assert "not the method's effect" in read_table("difference")["rankmatch threshold=0.2"][-1]
    assert read_table("difference")["rankmatch threshold=0.3"][0].endswith("unclear")
    figures = {path.stem.removeprefix("raf_default_recipe_") for path in sweep.glob("report/*.pdf")}
    assert figures == {"efficiency", "rankmatch_threshold"}


def test_sweep_report_published_data_set_shows_best_published_result(sweep):
    assert read_csv(sweep / "report/raf_default_recipe_cosine.csv")[-1][:3] == [
        "best published",
        "",
        "0.8427 (df_ldl)†",
    ]


def test_combined_latex_of_sweep_compiles(sweep, tmp_path):
    table = (sweep / "report/combined.tex").read_text()
    assert "our split is not the paper's" in table and table.count(r"\begin{tabular}") == 1
    assert table.startswith(r"\documentclass") and table.endswith("\\end{document}\n")
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex")
    (tmp_path / "a.tex").write_text(table)
    subprocess.run(
        ["pdflatex", "-halt-on-error", "a.tex"],
        cwd=tmp_path,
        check=True,
        capture_output=True,
        stdin=subprocess.DEVNULL,
    )


def test_ablation_table_zero_weight_run_is_the_baseline(tmp_path):
    for method, weight, kl in (
        ("supervised", 0, 0.7),
        ("rankmatch", 0, 0.6),
        ("rankmatch", 1, 0.5),
    ):
        write_fake_run(tmp_path, kl, method=method, **{f"{method}.prr_weight": weight})
    write_report(tmp_path)
    assert read_csv(next(tmp_path.glob("report/*_ablation.csv")))[1:] == [
        ["rankmatch prr_weight=1.0", "−0.100 (one pair)"]
    ]


def test_difference_interval_identical_seeds_includes_test_sampling_noise(tmp_path):
    """With all labels, seeds agree exactly, so the variance over seeds alone is 0."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 2))
    data = from_arrays(x, x[:, 0] + rng.normal(size=60))
    for method in ("supervised", "ridge"):
        for seed in (1, 2):
            train(
                get_config("custom", recipe="quick", method=method, seed=seed),
                tmp_path / f"{method}{seed}",
                data=data,
            )
    write_report(tmp_path)
    assert read_csv(next(tmp_path.glob("report/*_difference.csv")))[1][1].endswith("unclear")


def test_run_report_image_run_has_all_sections_in_order(run):
    page = (run / "report.html").read_text()
    assert re.findall("<h2>(.*)</h2>", page) == [
        "Data summary",
        "Metrics",
        "Ensemble",
        "Learning curve",
        "Label errors",
        "Active learning",
        "Examples",
        "Evidence",
        "Config",
        "Loss curves",
    ]
    assert f"photos/&lt;b&gt;{'a long name ' * 6}" in page


def test_write_report_existing_page_replaces_only_a_report(sweep, tmp_path):
    shutil.copytree(sweep / "0", tmp_path / "0")
    (tmp_path / "report.html").write_text("user text")
    with pytest.raises(UserError, match="not from an earlier report"):
        write_report(tmp_path)
    assert (tmp_path / "report.html").read_text() == "user text" and write_report(sweep).exists()


def test_write_report_page_of_earlier_release_is_replaced(sweep, tmp_path):
    shutil.copytree(sweep / "0", tmp_path / "0")
    page = tmp_path / "report.html"
    page.write_text("The folder <code>report</code> beside this page holds its tables as CSV")
    assert "<h2>" in write_report(tmp_path).read_text()


def test_format_number_small_value_keeps_significant_digits():
    assert [*map(format_number, (1.234e-8, -1.234e-8, 0.0012345, 1234.4))] == [
        "1.23e-08",
        "−1.23e-08",
        "0.001234",
        "1234",
    ]


def test_table_markup_in_cells_is_escaped():
    table = Table("name", "", [["<b>|", r"\input{x} 5%"]])
    assert table.to_markdown().startswith(r"| &lt;b&gt;\| | \\input{x} 5% |")
    assert r"\textbackslash{}input\{x\} 5\%" in table.to_latex()


def test_run_report_regression_has_figures_and_tolerates_missing_data(tmp_path):
    file = write_toy_file(tmp_path, "regression")
    train(make_toy_config({"data.file": file}), tmp_path / "run")
    write_report(tmp_path / "run")
    figures = {path.stem for path in tmp_path.glob("run/report/*.pdf")}
    assert figures == {"convergence", "scatter", "labels", "seriation"}
    file.unlink()
    assert "need the inputs are omitted" in write_report(tmp_path / "run").read_text()


@pytest.mark.parametrize(("name", "figure_count"), [("sweep", 2), ("run", 4)])
def test_report_page_in_browser_is_self_contained_and_responsive(
    request, tmp_path, name, figure_count
):
    if not (browser_file := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    page_copy = shutil.copy(request.getfixturevalue(name) / "report.html", tmp_path)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser_file).new_page(offline=True)
        events = []
        page.on("request", lambda request: events.append(request.url))
        page.on("dialog", lambda dialog: events.append(dialog.message) or dialog.dismiss())
        page.set_viewport_size({"width": 400, "height": 800})
        page.goto(f"file://{page_copy}")
        widths = page.eval_on_selector_all(
            "img:not(.sample)", "images => images.map(i => i.naturalWidth)"
        )
        assert len(widths) == figure_count and np.min(widths) > 500
        assert events == [f"file://{page_copy}"]
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        page.locator("summary").last.click()
        details_text = page.locator("details").last.inner_text()
        assert ("<img src=x" if name == "run" else "published, 10%") in details_text

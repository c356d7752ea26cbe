"""Writes a report: one self-contained page, and its tables and figures as files."""

import base64
import io
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import matplotlib

from rankmatch_jax.reporting import elements, figures, run_report, sweep_report, templates
from rankmatch_jax.reporting.elements import Plot, Section, Table
from rankmatch_jax.utils.errors import UserError
from rankmatch_jax.utils.files import write_atomically, write_csv, write_text

# Text of `page.html` that identifies a report, including those of earlier releases.
SIGNATURE = b"<code>report</code> beside this page holds its tables"
MARKER_FILE = ".ours"


def _prepare_export_directory(page_path: Path, export_directory: Path) -> None:
    """Marks `export_directory` as a report's, unless that would overwrite a user's files."""
    if page_path.exists():
        path, is_writable = page_path, page_path.is_file() and SIGNATURE in page_path.read_bytes()
    else:
        path = export_directory
        is_writable = not path.exists() or (path / MARKER_FILE).exists() or not any(path.iterdir())
    if not is_writable:
        raise UserError(f"{path} is not from an earlier report. Move it first.")
    write_text(export_directory / MARKER_FILE, "")


def _export_sections(sections: Sequence[Section], directory: Path) -> None:
    """Writes tables as CSV, Markdown and LaTeX, and plots as PDF."""
    combined_tables = []
    for section in sections:
        for element in section.elements:
            if isinstance(element, Table):
                write_csv(directory / f"{element.name}.csv", element.rows)
                write_text(directory / f"{element.name}.md", element.to_markdown())
                write_text(directory / f"{element.name}.tex", element.to_latex())
                if element.combined_title:
                    combined_tables.append(element)
            elif isinstance(element, Plot):
                with write_atomically(directory / f"{element.name}.pdf") as temporary_path:
                    element.figure.savefig(temporary_path, format="pdf")
        for stem, rows in section.csv_files.items():
            write_csv(directory / f"{stem}.csv", rows)
    if combined_tables:
        write_text(directory / "combined.tex", elements.format_combined_latex(combined_tables))


def _encode_plot(plot: Plot) -> str:
    png = io.BytesIO()
    plot.figure.savefig(png, format="png", dpi=160)
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def write_report(workdir: str | os.PathLike[str], baseline: str | None = None) -> Path:
    """Writes the report on a run, or on all the runs under a directory.

    Args:
      workdir: The run directory, or a directory of runs.
      baseline: A method of those runs, with which every other method is compared.

    Returns:
      The path of `report.html`.
    """
    directory = Path(workdir)
    page_path = directory / "report.html"
    is_single_run = (directory / "config.json").exists()
    if is_single_run and baseline is not None:
        raise UserError(
            f"baseline={baseline!r} expects a directory of runs, but workdir={workdir} is one run."
        )
    with matplotlib.rc_context(figures.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        sections = list(
            run_report.build_run_sections(directory)
            if is_single_run
            else sweep_report.build_sweep_sections(directory, baseline)
        )
        _prepare_export_directory(page_path, directory / "report")
        _export_sections(sections, directory / "report")
        page = templates.render_template(
            "page.html",
            title=directory.resolve().name,
            sections=sections,
            encode_plot=_encode_plot,
            format_number=elements.format_number,
        )
    write_text(page_path, page)
    return page_path

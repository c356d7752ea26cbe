"""Writes the contact sheet of `suggest`: one page with a thumbnail of each selected sample."""

from pathlib import Path
from typing import Any, NamedTuple

from rankmatch_jax.data.samples import Inputs
from rankmatch_jax.experiments.labeling import SampleColumns
from rankmatch_jax.inference import output_files
from rankmatch_jax.reporting import previews, templates
from rankmatch_jax.utils.files import write_text

THUMBNAIL_SIZE = 256
# Text of `contact_sheet.html` that identifies a contact sheet.
SIGNATURE = b'<div class="gallery" id="contact-sheet">'


class _Thumbnail(NamedTuple):
    column_name: str
    path: str | None
    url: str | None


class _SampleTile(NamedTuple):
    thumbnails: tuple[_Thumbnail, ...]
    metadata: dict[str, Any]


def check_sheet_path(path: Path, overwrite: bool) -> None:
    """Raises a `UserError` if `path` holds anything but an earlier contact sheet."""
    is_sheet = path.is_file() and SIGNATURE in path.read_bytes()
    output_files.check_output_path(path, overwrite or is_sheet)


def write_contact_sheet(path: Path, title: str, inputs: Inputs, columns: SampleColumns) -> None:
    """Writes a self-contained page.

    Args:
      path: The output file.
      title: The page's title.
      inputs: The samples, in the order of the table.
      columns: Their cells in the table.
    """
    thumbnails_by_part = []
    part_names = inputs.input_spec.spatial_parts
    for part_name, (name, paths) in zip(part_names, columns.images.items(), strict=True):
        urls = previews.encode_previews(inputs.get_part(part_name), THUMBNAIL_SIZE)
        thumbnails_by_part.append([_Thumbnail(name, *row) for row in zip(paths, urls, strict=True)])
    tiles = [
        _SampleTile(
            thumbnails=thumbnails,
            metadata={name: cells[index] for name, cells in columns.features.items()},
        )
        for index, thumbnails in enumerate(zip(*thumbnails_by_part, strict=True))
    ]
    is_wide = len(part_names) > 1 or inputs.input_spec.is_volume
    page = templates.render_template(
        "contact_sheet.html", title=title, tiles=tiles, is_wide=is_wide
    )
    write_text(path, page)

"""Renders the HTML templates of this directory. Every value is escaped."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image


def encode_image(pixels: np.ndarray) -> str:
    """Returns `[height, width]` or `[height, width, 3]` uint8 pixels as a JPEG data URL."""
    jpeg = io.BytesIO()
    Image.fromarray(pixels).save(jpeg, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()


def render_template(name: str, **variables: Any) -> str:
    """Renders the template file `name` with `variables` and `encode_image`."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    template = jinja2.Environment(loader=loader, autoescape=True).get_template(name)
    return template.render(encode_image=encode_image, **variables)

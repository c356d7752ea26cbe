"""Previews of images and volumes in any input format, as data URLs that a browser can show."""

import numpy as np

from rankmatch_jax.data.decoding.sources import ImageSource
from rankmatch_jax.data.parallel import map_with_errors
from rankmatch_jax.data.samples import Inputs
from rankmatch_jax.reporting.templates import encode_image
from rankmatch_jax.utils.errors import UserError
from rankmatch_jax.utils.progress import create_progress_bar

MAX_VOLUME_SIZE = 128


def _tile_middle_slices(volume: np.ndarray) -> np.ndarray:
    """Returns the middle slice along each axis of an `[x, y, z]` volume, side by side."""
    slices = [np.rot90(volume.take(side // 2, axis)) for axis, side in enumerate(volume.shape)]
    height = max(map(len, slices))
    return np.hstack([np.pad(image, ((0, height - len(image)), (0, 0))) for image in slices])


def encode_previews(inputs: Inputs, size: int) -> list[str | None]:
    """Decodes each input with its aspect ratio, and with the intensity window of its spec.

    Args:
      inputs: The images or volumes of one named input.
      size: The side of an image's preview, in pixels.

    Returns:
      A data URL for each row, or None where the input is absent.
    """
    spec = inputs.input_spec.replace_resize("pad")

    def encode_preview(source: ImageSource | None) -> bytes:
        if source is None:
            return b""
        if spec.is_volume:
            pixels = _tile_middle_slices(spec.decode(source, min(size, MAX_VOLUME_SIZE))[..., 0])
        else:
            pixels = spec.decode(source, size)
        return encode_image(pixels).encode()  # `map_with_errors` reserves `str` for errors.

    results = map_with_errors(encode_preview, inputs.values, spec.decode_chunk_size)
    progress, urls = create_progress_bar("Making previews", len(inputs), results), []
    for source, result in zip(inputs.values, progress, strict=True):
        if isinstance(result, str):
            raise UserError(f"{source} cannot be read: {result}.")
        urls.append(result.decode() or None)
    return urls

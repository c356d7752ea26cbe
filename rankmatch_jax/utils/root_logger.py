"""Keeps libraries from configuring the root logger of the caller's process."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def preserve_root_logger() -> Iterator[None]:
    """Adds a temporary handler to the root logger.

    Without one, absl, through which Orbax logs, and ONNX Runtime's quantizer both trigger
    `logging.basicConfig`.
    """
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)

"""Finds and parses the files of published data sets."""

from pathlib import Path

from rankmatch_jax.data.config import DataConfig
from rankmatch_jax.utils.errors import UserError

_NANKAI = "Ask its authors, Jufeng Yang's group at Nankai University, for it"
DOWNLOAD_HINTS = {
    "raf": "Ask for RAF-ML at http://www.whdeng.cn/RAF/model2.html",
    "emotion6": "Download Emotion6 from http://chenlab.ece.cornell.edu/downloads.html",
    "flickr": _NANKAI,
    "twitter": _NANKAI,
    "ferplus": "Get the votes from https://github.com/microsoft/FERPlus and FER2013 from Kaggle",
    "cifar10h": (
        "Get the votes from https://github.com/jcpeterson/cifar-10h and the binary version of"
        " CIFAR-10 from https://www.cs.toronto.edu/~kriz/cifar.html"
    ),
    "pde": "Leave data.dir unset to generate the data, or get the files of Zhang et al. (2023)",
    "utkface": "Download the aligned and cropped faces from https://susanqq.github.io/UTKFace",
    "agedb": (
        "Ask for AgeDB at https://ibug.doc.ic.ac.uk/resources/agedb and get agedb.csv from"
        " https://github.com/YyzHarry/imbalanced-regression"
    ),
    "ixi": "Download the T1 images and IXI.xls from https://brain-development.org/ixi-dataset",
}


def _get_data_directory(config: DataConfig) -> Path:
    return Path(config.dir or f"data/{config.name}").absolute()


def find_file(config: DataConfig, *patterns: str) -> Path | None:
    """Returns the first match of a glob pattern in `data.dir` or up to two levels below it."""
    globs = (prefix + pattern for prefix in ("", "*/", "*/*/") for pattern in patterns)
    paths = (path for glob in globs for path in sorted(_get_data_directory(config).glob(glob)))
    return next((path for path in paths if "__MACOSX" not in path.parts), None)


def require_file(config: DataConfig, *patterns: str) -> Path:
    """Returns the result of `find_file`, or raises an error that says where to get the data."""
    if (path := find_file(config, *patterns)) is None:
        raise UserError(
            f"data.name={config.name} needs {' or '.join(patterns)}, which is not in"
            f" {_get_data_directory(config)}.\n{DOWNLOAD_HINTS[config.name]} . Extract it into that"
            " directory, or set --config.data.dir=DIRECTORY."
        )
    return path


def read_fields(path: Path, value_count: int, has_header: bool = False) -> dict[str, list[float]]:
    """Parses a text file in which each line is a name followed by numbers.

    Args:
      path: The file, with fields separated by whitespace.
      value_count: The expected count of numbers per line.
      has_header: Whether to skip the first non-empty line.

    Returns:
      The numbers by name.
    """
    values_by_name: dict[str, list[float]] = {}
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    rows = [(number, line.split()) for number, line in enumerate(lines, 1) if line.strip()]
    for number, (name, *fields) in rows[1:] if has_header else rows:
        try:
            values = [float(field) for field in fields]
        except ValueError:
            values = []
        if len(values) != value_count:
            raise UserError(f"{path} line {number}: expected a name and {value_count} numbers.")
        if values_by_name.setdefault(name, values) != values:
            raise UserError(f"{path} line {number} repeats {name} with different values.")
    if not values_by_name:
        raise UserError(f"{path} has no rows.")
    return values_by_name

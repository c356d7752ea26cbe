"""Readers of the age regression data sets UTKFace, AgeDB-DIR and IXI."""

import collections
import functools
import logging
import re

import numpy as np

from rankmatch_jax.data.config import DataConfig
from rankmatch_jax.data.dataset import Dataset
from rankmatch_jax.data.decoding.input_spec import ImageSpec, VolumeSpec
from rankmatch_jax.data.readers.publisher_files import require_file
from rankmatch_jax.data.readers.raw_inputs import list_input_files
from rankmatch_jax.data.tables import loaders
from rankmatch_jax.data.tables.dataset_builder import read_splits
from rankmatch_jax.tasks import REGRESSION
from rankmatch_jax.utils.errors import DataIssue, raise_issues

log = logging.getLogger(__name__)

_make_age_dataset = functools.partial(Dataset, target_names=["age"], task=REGRESSION)


def read_utkface(config: DataConfig) -> Dataset:
    """Reads UTKFace, whose file names begin with the age."""
    directory = require_file(config, "UTKFace/*_*.jpg", "*_*.jpg.chip.jpg").parent
    files = [file for file in list_input_files(directory, "image") if file.parent == directory]
    ages = {file.name: file.name.partition("_")[0] for file in files}
    invalid_names = [name for name, age in ages.items() if not age.isdecimal()]
    raise_issues([DataIssue("a name does not begin with an age", name) for name in invalid_names])
    targets = np.array(list(ages.values()), float)[:, None]
    return _make_age_dataset(ids=list(ages), inputs=files, targets=targets, input_spec=ImageSpec())


def read_agedb(config: DataConfig) -> Dataset:
    """Reads AgeDB-DIR, with its many-, medium- and few-shot subsets (Yang et al., 2021)."""
    table = loaders.load_table(require_file(config, "agedb.csv"), ("age", "path", "split"))
    directory = require_file(config, "AgeDB/*.jpg").parents[1]
    ages, age_issues = table.read_numbers(["age"])
    splits, split_issues = read_splits(table, table["split"])
    train_count_by_age = collections.Counter(ages[np.array(splits) == "train", 0])
    counts = np.array([train_count_by_age[age] for age in ages[:, 0]])
    return _make_age_dataset(
        ids=table["path"].cells,
        inputs=[directory / name for name in table["path"].cells],
        targets=ages,
        input_spec=ImageSpec(),
        splits=splits,
        subsets=np.where(counts > 100, "many", np.where(counts < 20, "few", "medium")),
        locations=[*map(table.format_location, range(len(table)))],
        issues=age_issues + split_issues,
    )


def read_ixi(config: DataConfig) -> Dataset:
    """Reads IXI's T1 scans, grouped by subject."""
    table = loaders.load_table(require_file(config, "IXI.xls"), ("IXI_ID", "AGE"))
    rows, issues = table.read_numbers(["IXI_ID", "AGE"])
    age_by_subject: dict[int, float] = {}
    for subject, age in rows[~np.isnan(rows).any(-1)]:
        if age_by_subject.setdefault(int(subject), age) != age:
            age_by_subject[int(subject)] = np.nan
    directory = require_file(config, "IXI*-T1.nii*").parent
    matches = {
        f: re.match(r"IXI(\d+)-.*-T1\.", f.name) for f in list_input_files(directory, "volume")
    }
    subjects = {file: int(match[1]) for file, match in matches.items() if match}
    ages = np.array([[age_by_subject.get(subject, np.nan)] for subject in subjects.values()])
    if unlabeled_count := np.isnan(ages).sum():
        log.info("%d scans have no age or conflicting ages, and are unlabeled.", unlabeled_count)
    return _make_age_dataset(
        ids=[str(file.relative_to(directory)) for file in subjects],
        inputs=list(subjects),
        targets=ages,
        input_spec=VolumeSpec(field_of_view_mm=(260, 260, 220), normalize_per_scan=True),
        groups=[*map(str, subjects.values())],
        issues=issues,
    )

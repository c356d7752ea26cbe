"""AgeDB and IXI from their real label files, with generated images that encode the age."""

import csv
import shutil

import nibabel
import numpy as np
import pandas as pd
import pytest

from rankmatch_jax import get_config, load, train
from rankmatch_jax.utils.files import read_csv
from tests.helpers import SMALL_CNN, require_real_data, save_image


@pytest.mark.usefixtures("optimized_compilation")
def test_train_on_agedb_labels_beats_constant_baseline(tmp_path):
    with open(shutil.copy(require_real_data("formats/agedb.csv"), tmp_path)) as file:
        for seed, row in enumerate(csv.DictReader(file)):
            save_image(tmp_path / row["path"], seed, 8, color=2 * int(row["age"]))
    settings = {"data.dir": tmp_path, "train.steps": 200, "train.log_every": 100}
    results = train(get_config("agedb", SMALL_CNN | settings), tmp_path / "run")
    assert [results["counts"][split] for split in ("labeled", "validation", "test")] == [
        407,
        2140,
        2140,
    ]
    for metric in ("mae", "mae_many", "mae_medium", "mae_few"):
        assert results["test"][metric] < 0.6 * results["constant"][metric]


def test_train_on_ixi_labels_beats_constant_baseline_without_subject_leakage(tmp_path):
    ages = pd.read_excel(
        shutil.copy(require_real_data("formats/IXI.xls"), tmp_path), engine="calamine"
    )
    ages = ages.drop_duplicates("IXI_ID").set_index("IXI_ID")["AGE"].dropna()
    radii = np.linalg.norm(np.indices((16, 16, 16)) - 7.5, axis=0)
    (tmp_path / "IXI-T1").mkdir()
    for subject in [*ages.index[:90], 219]:
        noise = np.random.default_rng(subject).uniform(0, 0.05, radii.shape)
        brain = (radii < 7) * (np.clip(radii - ages[subject] / 14, 0, 1) + noise)
        for site in ["Guys", "HH"][: 1 + (subject < 30)]:
            scan = nibabel.Nifti1Image(
                brain.astype(np.float32) ** len(site) ** 0.1, np.diag([14, 14, 14, 1])
            )
            scan.to_filename(tmp_path / f"IXI-T1/IXI{subject:03d}-{site}-0828-T1.nii.gz")

    settings = SMALL_CNN | {"data.dir": tmp_path, "data.labeled_fraction": 0.6, "train.steps": 200}
    results = train(
        get_config("ixi", settings | {"train.unlabeled_batch_size": 8}), tmp_path / "run"
    )
    assert results["test"]["mae"] < 0.6 * results["constant"]["mae"]
    splits = read_csv(tmp_path / "run/splits.csv")[1:]
    test_subjects, train_subjects = (
        {n[:6] for n, split in splits if (split == "test") == is_test} for is_test in (1, 0)
    )
    assert (
        test_subjects.isdisjoint(train_subjects)
        and ["IXI219-Guys-0828-T1.nii.gz", "unlabeled"] in splits
    )
    assert np.isfinite(
        load(tmp_path / "run").predict(require_real_data("formats/ch2bet.nii.gz"))
    ).all()

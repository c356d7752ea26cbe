"""Validation of a dataset's inputs, and construction of `Samples` from its rows."""

import collections
import dataclasses
import operator
from collections.abc import Mapping, Sequence

import numpy as np

from rankmatch_jax.data import outliers
from rankmatch_jax.data.dataset import MIN_LABELS, Dataset, check_limits, make_issues
from rankmatch_jax.data.decoding.input_spec import (
    METADATA_INPUT,
    InputSpec,
    MultiInputSpec,
    SpatialSpec,
    VectorSpec,
    get_part_values,
)
from rankmatch_jax.data.duplicates import find_near_duplicates, label_connected_components
from rankmatch_jax.data.file_scan import ABSENT_DIGEST, FileScan
from rankmatch_jax.data.parallel import MISSING_FILE_ERROR
from rankmatch_jax.data.samples import Inputs, Samples
from rankmatch_jax.utils.errors import DataIssue, UserError, raise_issues

# Aspect ratios vary if they differ by more than this factor, apart from 2% at each end.
_MAX_ASPECT_RATIO_SPREAD = 1.1


@dataclasses.dataclass(frozen=True, eq=False)
class ValidatedDataset:
    """A dataset whose inputs are all readable.

    Attributes:
      dataset: the rows that passed validation.
      digests: the content digest of each row's input.
      duplicate_ids: `[rows]`, equal for rows whose inputs are duplicates.
      file_stats: `[rows, spatial parts]` of `FILE_STATS_DTYPE`, with zeros for an absent image;
        empty for feature vectors.
      part_digests: for a `MultiInputSpec`, the digests of each part, by name.
    """

    dataset: Dataset
    digests: Sequence[str]
    duplicate_ids: np.ndarray
    file_stats: np.ndarray
    part_digests: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)

    def _get_part_stats(self, name: str, indices: np.ndarray | slice) -> np.ndarray:
        """Returns the statistics of the files of the input `name` in the rows at `indices`."""
        stats = self.file_stats[indices, list(self.dataset.input_spec.parts).index(name)]
        return stats[stats["extent"].any(-1)]

    @property
    def has_varying_aspect_ratios(self) -> bool:
        """Whether the images of any one input differ in their width over their height."""
        if not self.dataset.input_spec.is_image:
            return False
        for name in self.dataset.input_spec.spatial_parts:
            ratios = self._get_part_stats(name, slice(None))["aspect_ratio"]
            low, high = np.quantile(ratios, (0.02, 0.98)) if len(ratios) else (1, 1)
            if high > _MAX_ASPECT_RATIO_SPREAD * low:
                return True
        return False

    def list_content_digests(self) -> list[list[str]]:
        """Returns for each row the digests of its images or volumes, or of its single input."""
        names = self.dataset.input_spec.spatial_parts or [""]
        columns = [self.part_digests.get(name, self.digests) for name in names]
        return [[d for d in row if d != ABSENT_DIGEST] for row in zip(*columns, strict=True)]

    def fit_input_spec(self, indices: np.ndarray) -> InputSpec:
        """Returns the dataset's input spec, fitted to the files of the rows at `indices`."""

        def fit_part(name: str, part: InputSpec) -> InputSpec:
            if not isinstance(part, SpatialSpec):
                return part
            stats = self._get_part_stats(name, indices)
            if name and not len(stats):
                raise UserError(f"No training row has a file for the input '{name}'.")
            return part.fit(stats)

        return self.dataset.input_spec.map_parts(fit_part)

    def make_inputs(self, input_spec: InputSpec) -> Inputs:
        """Returns the inputs of all rows, to be decoded by `input_spec`."""
        return Inputs(
            values=self.dataset.inputs,
            digests=self.digests,
            input_spec=input_spec,
            part_digests=self.part_digests,
        )

    def make_samples(
        self, indices: np.ndarray, labeled_indices: np.ndarray, input_spec: InputSpec
    ) -> Samples:
        """Builds a learner's training set.

        Args:
          indices: the rows to include.
          labeled_indices: the rows that keep their targets and vote counts.
          input_spec: how to decode the inputs.

        Returns:
          One sample per index. Outlying feature values are replaced by NaN.
        """
        dataset, is_labeled = self.dataset, np.isin(indices, labeled_indices)
        vote_counts = np.nan if dataset.vote_counts is None else dataset.vote_counts[indices]
        groups = dataset.groups and [dataset.groups[index] for index in indices]
        inputs = self.make_inputs(input_spec)[indices]
        if not input_spec.is_spatial:
            inputs.values[outliers.find_outliers(inputs.values)] = np.nan
        elif METADATA_INPUT in input_spec.parts:
            vectors = inputs.get_part(METADATA_INPUT).values
            vectors[outliers.find_outliers(vectors)] = np.nan
            inputs.values[:] = [
                (*row[:-1], v) for row, v in zip(inputs.values, vectors, strict=True)
            ]
        return Samples(
            inputs=inputs,
            targets=np.where(is_labeled[:, None], dataset.targets[indices], np.nan),
            task=dataset.task,
            target_names=dataset.target_names,
            group_ids=label_connected_components(self.duplicate_ids[indices], groups),
            vote_counts=np.where(is_labeled, vote_counts, np.nan),
            ratings=dataset.ratings,
        )


def _compute_replicate_suffixes(dataset: Dataset, digests: Sequence[str]) -> list[str]:
    """Returns a suffix per row that distinguishes replicates: equal features, different targets.

    It is empty for the first row with each digest, and equal for duplicates. Among replicates,
    integer targets coincide by chance, so they do not mark a duplicate.
    """
    indices_by_digest = collections.defaultdict(list)
    for index, digest in enumerate(digests):
        indices_by_digest[digest].append(index)
    suffixes, has_label = [""] * len(digests), dataset.has_label
    for indices in (indices for indices in indices_by_digest.values() if len(indices) > 1):
        texts = {i: " ".join(f"{y + 0.0:.9g}" for y in dataset.targets[i]) for i in indices}
        if len({texts[index] for index in indices if has_label[index]}) < 2:
            continue
        counts = collections.Counter[str]()
        for index, text in texts.items():
            if counts[text] or text != texts[indices[0]]:
                suffixes[index] = f" {text} {counts[text]}"
            counts[text] += not np.nan_to_num(dataset.targets[index] % 1).any()
    return suffixes


def _validate_vectors(dataset: Dataset, issues: list[DataIssue]) -> ValidatedDataset:
    vectors = np.asarray(dataset.inputs, np.float64) + 0.0  # Makes -0.0 equal 0.0 in bytes.
    is_infinite = np.isinf(vectors).any(-1)
    raise_issues(issues + make_issues(dataset.row_locations, is_infinite, "a feature is infinite"))
    digests = Inputs.from_values(vectors, dataset.input_spec).digests
    suffixes = _compute_replicate_suffixes(dataset, digests)
    keys = dataset.split_keys and list(map(operator.add, dataset.split_keys, suffixes))
    spec = VectorSpec(version=dataset.input_spec.version, feature_dim=vectors.shape[1])
    return ValidatedDataset(
        dataset=dataclasses.replace(dataset, inputs=vectors, input_spec=spec, split_keys=keys),
        digests=digests,
        duplicate_ids=label_connected_components(list(map(operator.add, digests, suffixes))),
        file_stats=np.empty(0),
    )


def _validate_files(dataset: Dataset, issues: list[DataIssue]) -> ValidatedDataset:
    """Scans the files of all parts together, so that duplicates are also found across parts."""
    spec, parts = dataset.input_spec, dataset.input_spec.spatial_parts
    columns = [get_part_values(dataset.inputs, spec, name) for name in parts]
    is_present = np.array([[source is not None for source in c] for c in columns], bool).T
    row_indices, part_indices = np.nonzero(is_present)
    sources = [columns[part][row] for row, part in zip(row_indices, part_indices, strict=True)]
    scan = FileScan(sources, next(iter(parts.values())))
    locations, has_label, excluded = dataset.row_locations, dataset.has_label, [*dataset.excluded]
    reported_locations = {issue.location.partition(" (")[0] for issue in issues}
    for file_index, error in scan.errors.items():
        index, name = row_indices[file_index], list(parts)[part_indices[file_index]]
        detail = f"{dataset.ids[index]} ({f'{name}: ' if len(parts) > 1 else ''}{error})"
        if not has_label[index]:
            excluded.append(DataIssue("an unlabeled file is unreadable", detail))
        elif locations[index] not in reported_locations or error != MISSING_FILE_ERROR:
            prefix = "" if locations[index] == dataset.ids[index] else f"{locations[index]}: "
            issues.append(DataIssue("a labeled file is unreadable", prefix + detail))
    raise_issues(issues)
    readable = np.setdiff1d(np.arange(len(locations)), row_indices[list(scan.errors)])
    file_components = label_connected_components(
        scan.digests, row_indices, pairs=list(find_near_duplicates(scan))
    )
    file_stats = np.zeros(is_present.shape, scan.file_stats.dtype)
    file_stats[is_present] = scan.file_stats
    first_files = np.searchsorted(row_indices, readable)
    dataset = dataclasses.replace(dataset.select_rows(readable), excluded=excluded)
    if isinstance(spec, MultiInputSpec):
        inputs = Inputs.from_values(dataset.inputs, spec)
    else:
        inputs = Inputs(dataset.inputs, [scan.digests[index] for index in readable], spec)
    return ValidatedDataset(
        dataset=dataset,
        digests=inputs.digests,
        duplicate_ids=file_components[first_files],
        file_stats=file_stats[readable],
        part_digests=inputs.part_digests,
    )


def validate_dataset(dataset: Dataset, min_label_count: int = MIN_LABELS) -> ValidatedDataset:
    """Checks every input, finds duplicates, and excludes unlabeled files that are unreadable.

    Raises:
      UserError: one message with the reader's issues, every unreadable labeled input, and whether
        fewer than `min_label_count` rows have a label.
    """
    check_limits(*dataset.targets.shape)
    issues, label_count = list(dataset.issues), dataset.has_label.sum()
    if label_count < min_label_count:
        message = (
            f"too few labels: {label_count} rows have one; expected at least {min_label_count}"
        )
        issues.append(DataIssue(message))
    if dataset.input_spec.is_spatial:
        return _validate_files(dataset, issues)
    return _validate_vectors(dataset, issues)

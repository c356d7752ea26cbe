"""Composes the probe's kernel set from the outputs of encoders and vector featurizers."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rankmatch_jax.learners.probe import components
from rankmatch_jax.learners.probe.components import KernelComponent
from rankmatch_jax.learners.probe.imputation import fit_input_imputer
from rankmatch_jax.models.encoder import FeatureSlice, get_feature_slices
from rankmatch_jax.models.input_imputer import InputImputer
from rankmatch_jax.models.kernels import Basis, KernelInputs, KnnKernel, LinearKernel
from rankmatch_jax.models.named_input import NamedInput
from rankmatch_jax.models.probe import standardize_features

PRIOR_WEIGHTS = {"pooled": 1.0, "mean": 0.5, "std": 0.5}  # By `FeatureSlice.statistic`.
CENTER_RADII = (0.5, 1.5)  # In grid cells.
CENTER_PRIOR_WEIGHT = 0.5
VOXEL_PRIOR_WEIGHT = 10.0  # About half of the total of one slice's components.
METADATA_PRIOR_WEIGHT = 0.02  # Beside images. The labels must give evidence for a larger weight.
SECONDARY_AXIS_COUNT = 64
MAX_PIECEWISE_LINEAR_COLUMNS = 300
MIN_REFERENCE_KERNEL_COLUMNS = 32  # With fewer, labels alone determine the relevant directions.

ProbeFeaturizer = Any  # A `Featurizer` with a `feature_dim`.
WeightedColumns = list[tuple[slice | np.ndarray, float]]  # Each weight is a total variance.


@dataclasses.dataclass(frozen=True)
class KernelSet:
    """The components of the probe's kernel, and the preprocessing of their inputs.

    Attributes:
      feature_mean: `[feature_dim]`, over the concatenated outputs of the featurizers.
      feature_std: `[feature_dim]`.
      basis: Maps standardized features to projections; empty for the identity.
      components: The summands of the kernel.
      reference: The inputs of the reference set.
      imputer: Completes the standardized features of samples with several images.
    """

    feature_mean: np.ndarray
    feature_std: np.ndarray
    basis: Basis
    components: Sequence[KernelComponent]
    reference: KernelInputs
    imputer: InputImputer | None = None

    @property
    def knn_kernels(self) -> list[KnnKernel]:
        return [c.kernel for c in self.components if isinstance(c.kernel, KnnKernel)]

    def compute_inputs(self, features: np.ndarray) -> KernelInputs:
        """Standardizes and projects `[rows, feature_dim]` featurizer outputs."""
        standardized = standardize_features(features, self.feature_mean, self.feature_std)
        imputed = self.imputer(standardized) if self.imputer else standardized
        return KernelInputs.from_features(imputed, self.basis)

    def compute_features(self, inputs: KernelInputs) -> list[np.ndarray]:
        """Returns each component's `[rows, features]` array."""
        return [component.kernel.compute_features(inputs) for component in self.components]


def locate_features(featurizers: Sequence[ProbeFeaturizer]) -> list[list[FeatureSlice]]:
    """Returns each featurizer's slices, in the concatenation of their outputs; none for vectors."""
    offsets = np.cumsum([0, *(featurizer.feature_dim for featurizer in featurizers)]).tolist()
    return [
        [s.shift_columns(offset) for s in get_feature_slices(featurizer)]
        for featurizer, offset in zip(featurizers, offsets, strict=False)
    ]


def _group_by_image(featurizers: Sequence[ProbeFeaturizer]) -> list[list[ProbeFeaturizer]]:
    """Groups adjacent featurizers that read the same image, or the same slice of a volume."""

    def get_key(featurizer: ProbeFeaturizer) -> tuple[str, type, int | None]:
        inner = featurizer.featurizer if isinstance(featurizer, NamedInput) else featurizer
        return featurizer.input_name, type(inner), getattr(inner, "axis", None)

    return [list(group) for _, group in itertools.groupby(featurizers, get_key)]


def _find_center_columns(slices: Sequence[FeatureSlice]) -> list[np.ndarray]:
    """Returns the columns of the grids' central cells for each radius that selects any.

    Images are often cropped around their subject, while most cells of a grid are background.
    """
    by_radius = [np.concatenate([s.get_center_columns(r) for s in slices]) for r in CENTER_RADII]
    return [columns for columns in by_radius if len(columns)]


def _group_columns_by_depth(
    encoder_slices: Sequence[list[FeatureSlice]], prior_weights: Mapping[str, float]
) -> tuple[WeightedColumns, WeightedColumns, WeightedColumns]:
    """Returns the columns that represent the encoders' early, middle and late blocks."""
    early, middle, late = WeightedColumns(), WeightedColumns(), WeightedColumns()
    for slices in encoder_slices:
        means = [(s.columns, 1.0) for s in slices if s.statistic == "mean"]
        late += [(slices[0].columns, 2.0), *means[-2:]]
        early += means[: max(len(means) // 2, 1)]
        blocks = [s.block for s in slices if s.statistic == "mean"]
        blocks = blocks[len(blocks) // 3 : len(blocks) - len(blocks) // 3]
        middle += [(s.columns, prior_weights[s.statistic]) for s in slices if s.block in blocks]
    return early, middle, late


def _compute_axes(
    features: np.ndarray,
    weighted_columns: WeightedColumns,
    axis_count: int = components.PRINCIPAL_AXIS_COUNT,
) -> LinearKernel:
    """Returns the map from some columns to their principal components, of which there is >= 1."""
    weights = np.zeros(features.shape[1])
    for columns, variance in weighted_columns:
        weights[columns] = (variance / len(weights[columns])) ** 0.5
    indices = np.flatnonzero(weights)
    block = features.take(indices, axis=1)
    axes = components.compute_principal_axes(block, weights[indices], axis_count)
    return LinearKernel(indices, axes if axes.size else np.zeros((len(indices), 1), np.float32))


def _round_axes(axes: LinearKernel, divisor: np.ndarray | float = 1.0) -> LinearKernel:
    """Rescales axes and rounds them to float16, so that the fit uses the basis that is stored."""
    assert axes.weights is not None
    weights = axes.weights / divisor
    weights = (weights / max(np.abs(weights).max(), 1e-12) / 64).astype(np.float16)
    return dataclasses.replace(axes, weights=weights.astype(np.float32))


class _SearchSpace(NamedTuple):
    """The axes of a nearest-neighbor search, and two arguments of `make_knn_component`."""

    axes: LinearKernel
    value_scale: np.ndarray | float = 1.0
    prior_weight: float = components.REFERENCE_PRIOR_WEIGHT


def _make_encoder_components(
    features: np.ndarray,
    encoder_slices: Sequence[list[FeatureSlice]],
    grid_weight: float,
    neighbor_count: int | None,
) -> tuple[list[KernelComponent | None], Basis, np.ndarray]:
    """Returns the components on the features of one image, their basis, and the projections."""
    slices = [s for slices in encoder_slices for s in slices]
    prior_weights = PRIOR_WEIGHTS | {"grid": grid_weight, "voxels": VOXEL_PRIOR_WEIGHT}
    center_weight = CENTER_PRIOR_WEIGHT * grid_weight
    centers = _find_center_columns(slices) if grid_weight else []
    linear: WeightedColumns = [(s.columns, prior_weights[s.statistic]) for s in slices]
    linear += [(columns, center_weight) for columns in centers]
    result: list[KernelComponent | None] = [
        components.make_linear_component(columns, weight) for columns, weight in linear if weight
    ]
    if neighbor_count is None or slices[0].statistic == "voxels":
        return result, [], features[:, :0]

    early, middle, late = _group_columns_by_depth(encoder_slices, prior_weights)
    late_axes = _round_axes(_compute_axes(features, late))
    # Middle blocks encode shape and layout. Partial whitening limits their leading axes' weight.
    middle_axes = _compute_axes(features, middle, SECONDARY_AXIS_COUNT)
    middle_scale = (middle_axes.project_features(features).std(0) + 1e-12) ** 0.5
    spaces = [
        _SearchSpace(axes=late_axes),
        _SearchSpace(axes=_round_axes(middle_axes, middle_scale), value_scale=middle_scale),
    ]
    if centers:
        center_axes = _compute_axes(features, [(min(centers, key=len), 1.0)], SECONDARY_AXIS_COUNT)
        spaces.append(_SearchSpace(axes=_round_axes(center_axes), prior_weight=center_weight))
    basis = [space.axes for space in spaces]
    reference, start = KernelInputs.from_features(features, basis), 0
    result.append(components.make_pca_component(features, late_axes))
    for axes, value_scale, weight in spaces:
        assert axes.weights is not None
        columns = slice(start, start + axes.weights.shape[1])
        result.append(
            components.make_knn_component(reference, columns, neighbor_count, value_scale, weight)
        )
        start = columns.stop
    result.append(
        components.make_cca_component(features, late_axes, _compute_axes(features, early))
    )
    return result, basis, reference.projections


def _make_vector_components(
    reference: KernelInputs, feature_columns: slice, neighbor_count: int | None
) -> Iterator[KernelComponent | None]:
    """Yields the components on `feature_columns`, which are also the last projection columns."""
    vectors, projection_dim = reference.features[:, feature_columns], reference.projections.shape[1]
    column_count = vectors.shape[1]
    columns = slice(projection_dim - column_count, projection_dim)
    linear = components.make_linear_component(feature_columns)
    yield linear._replace(ard_indices=np.arange(column_count))
    yield components.make_matern_component(reference, columns)
    if column_count <= MAX_PIECEWISE_LINEAR_COLUMNS:
        yield components.make_piecewise_linear_component(reference, columns)
    if neighbor_count is not None and column_count >= MIN_REFERENCE_KERNEL_COLUMNS:
        axes = components.compute_principal_axes(vectors, np.ones(column_count))
        yield components.make_pca_component(reference.features, LinearKernel(feature_columns, axes))
        yield components.make_knn_component(reference, columns, neighbor_count)


def _shift_columns(kernel: LinearKernel, offset: int) -> LinearKernel:
    """Converts the feature columns of one image's kernel to those of the whole sample."""
    columns = kernel.columns
    if isinstance(columns, slice):
        return dataclasses.replace(
            kernel, columns=slice(columns.start + offset, columns.stop + offset)
        )
    return dataclasses.replace(kernel, columns=columns + offset)


def _shift_component(
    component: KernelComponent, feature_offset: int, projection_offset: int
) -> KernelComponent:
    """Converts the column indices of one image's component to those of the whole sample."""
    kernel = component.kernel
    if isinstance(kernel, KnnKernel):
        start_column = kernel.start_column + projection_offset
        return component._replace(kernel=dataclasses.replace(kernel, start_column=start_column))
    assert isinstance(kernel, LinearKernel)
    return component._replace(kernel=_shift_columns(kernel, feature_offset))


def _standardize_features(features: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the standardized float32 features, their mean and their standard deviation."""
    features = features.astype(np.float32)
    mean = features.mean(0)
    features -= mean
    std = np.sqrt(np.einsum("ij,ij->j", features, features) / len(features))
    std = np.where(std > 1e-4, std, 1)
    features /= std
    return features, mean, std


def _fit_imputer(
    featurizers: Sequence[ProbeFeaturizer], features: np.ndarray
) -> InputImputer | None:
    """Returns the imputer of standardized `features`; None unless they are of several images."""
    by_input = dict[str, list[FeatureSlice]]()
    for featurizer, slices in zip(featurizers, locate_features(featurizers), strict=True):
        if slices:
            by_input.setdefault(featurizer.input_name, []).extend(slices)
    return fit_input_imputer(features, list(by_input.values())) if len(by_input) > 1 else None


def build_kernel_set(
    featurizers: Sequence[ProbeFeaturizer],
    features: np.ndarray,
    grid_weight: float,
    neighbor_count: int | None,
) -> KernelSet:
    """Builds the kernel set for any combination of encoders and vector featurizers.

    Encoders get a linear kernel per feature slice and on the centers of their grids. Vectors get
    linear, Matérn and piecewise linear kernels that share one ARD weight per column. Both also get
    PCA and nearest-neighbor kernels from the reference set, and encoders a CCA kernel.
    Each image of a sample, and each slice of a volume, has its own kernels. Voxels get a linear
    kernel.

    Args:
      featurizers: The featurizers, in the order of their columns. At most one reads vectors.
      features: Their concatenated outputs for the reference set, `[references, feature_dim]`.
      grid_weight: The prior weight of the encoders' patch grids.
      neighbor_count: The maximum number of neighbors; None omits the PCA, CCA and
        nearest-neighbor kernels.

    Returns:
      The kernel set, in float32 if there is an encoder.
    """
    mean, std = np.zeros(features.shape[1]), np.ones(features.shape[1])
    has_encoder = any(map(get_feature_slices, featurizers))
    if has_encoder:  # Otherwise `VectorScaler` has standardized the features.
        features, mean, std = _standardize_features(features)
    if imputer := _fit_imputer(featurizers, features):
        features = imputer(features)
    result, basis = list[KernelComponent | None](), list[LinearKernel]()
    reference, start = KernelInputs(features=features, projections=features[:, :0]), 0
    for group in _group_by_image(featurizers):
        columns = slice(start, start + sum(featurizer.feature_dim for featurizer in group))
        offset, start = reference.projections.shape[1], columns.stop
        if not get_feature_slices(group[0]):
            projections = np.hstack([reference.projections, features[:, columns]])
            reference = reference._replace(projections=projections)
            weight = METADATA_PRIOR_WEIGHT if has_encoder else 1
            result += [
                component._replace(prior_weight=weight * component.prior_weight)
                for component in filter(
                    None, _make_vector_components(reference, columns, neighbor_count)
                )
            ]
            if has_encoder:
                basis.append(LinearKernel(columns, np.eye(group[0].feature_dim, dtype=np.float32)))
            continue
        image_components, image_basis, projections = _make_encoder_components(
            features[:, columns], locate_features(group), grid_weight, neighbor_count
        )
        result += [_shift_component(c, columns.start, offset) for c in image_components if c]
        reference = reference._replace(projections=np.hstack([reference.projections, projections]))
        basis += [_shift_columns(axes, columns.start) for axes in image_basis]
    return KernelSet(
        feature_mean=mean,
        feature_std=std,
        basis=basis,
        components=[component for component in result if component],
        reference=reference,
        imputer=imputer,
    )

"""Builds current models from the weights of format 1. `manifest` is a run's `model.json`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import flax.linen as nn
import numpy as np

from rankmatch_jax.data.decoding.input_spec import InputSpec
from rankmatch_jax.learners.solvers import SOLVERS
from rankmatch_jax.learners.solvers.base import SolverInputs
from rankmatch_jax.learners.solvers.knn import KNN
from rankmatch_jax.learners.solvers.learner import SolverModel
from rankmatch_jax.models.base import Model
from rankmatch_jax.models.encoder import Encoder, FeatureLayout, SharedWeights
from rankmatch_jax.models.ensemble import TeacherStudentEnsemble
from rankmatch_jax.models.featurizers import ImageResizer, VectorScaler
from rankmatch_jax.models.kernels import KnnKernel
from rankmatch_jax.models.network import NetworkModel, TargetScaler
from rankmatch_jax.models.probe import InversePowerTransform, ProbeModel
from rankmatch_jax.networks.head import BackboneWithHead
from rankmatch_jax.networks.registry import BACKBONES
from rankmatch_jax.networks.resnet import ResNet
from rankmatch_jax.networks.vit import ViT
from rankmatch_jax.storage.checkpoints import CheckpointStore
from rankmatch_jax.storage.migrations import format_2
from rankmatch_jax.tasks import TASKS
from rankmatch_jax.utils import cache, files
from rankmatch_jax.utils.errors import UserError

# Constants of format 1's code, which its run directories do not store.
_LAYOUT = FeatureLayout(mean_blocks=(10, 12), grid_blocks=(8, 10, 12), grid_size=7)
_SELF_WEIGHT, _ROWS_PER_NEIGHBOR, _DUPLICATE_THRESHOLD = 0.3, 50, 0.999

Arrays = Mapping[str, np.ndarray]


def build_input_spec(manifest: Mapping[str, Any], allow_truncated: bool = False) -> InputSpec:
    """Returns the spec that decodes inputs as format 1 did."""
    fields = {
        "modality": manifest["kind"],
        "feature_dim": manifest["shape"][0],
        "integer_window": (0, 65535),
        "float_window": (0, 1),
        "field_of_view_mm": (260, 260, 220),
        "normalize_per_scan": True,
        "allow_truncated": allow_truncated,
    }
    return InputSpec.from_json(format_2.select_input_spec_fields(fields))


def read_item(path: Path) -> dict[str, np.ndarray]:
    """Reads an Orbax item from the OCDBT store of process 0.

    Orbax itself reads the merged store, which is empty under a path such as `a [b]`.
    """
    import tensorstore

    store = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{path}/ocdbt.process_0/"}}
    try:
        entries = json.loads((path / "_METADATA").read_bytes())["tree_metadata"].values()
        futures = {
            name: tensorstore.open({"driver": "zarr", "kvstore": store | {"path": name}}, open=True)
            for name in (entry["key_metadata"][0]["key"] for entry in entries)
        }
        return {name.replace("|", "/"): f.result().read().result() for name, f in futures.items()}
    except (OSError, ValueError, KeyError) as error:
        raise files.CorruptFileError(f"{path} is corrupt.") from error


def _build_module(settings: Mapping[str, Any], dropout: float) -> Any:
    backbone = BACKBONES[settings["backbone"]].replace_fields(
        hidden=tuple(settings["hidden"]),
        init_std=settings["init_std"],
        frozen_layer_count=0 if settings["cached"] else settings["frozen_layers"],
        precision=settings["precision"],
    )
    if isinstance(backbone.module, ResNet) and settings["precision"] == "auto":
        backbone = backbone.replace_fields(precision="float32")
    if isinstance(backbone.module, ViT):
        return backbone.module
    return backbone.replace_fields(dropout=dropout).module


def _build_featurizer(run_directory: Path, manifest: Mapping[str, Any], scales: Arrays) -> Any:
    settings, size = manifest["model"], manifest["model"]["image_size"]
    if manifest["kind"] == "vector":
        zeros = np.zeros(manifest["shape"][0])
        offset = scales.get("input_shift", zeros)
        return VectorScaler(
            imputed_value=offset,
            lower_bound=zeros - np.inf,
            upper_bound=zeros + np.inf,
            offset=offset,
            scale=scales.get("input_scale", zeros + 1),
        )
    if not settings["cached"]:
        return ImageResizer(size=size, decode_size=size)
    module, path = _build_module(settings, dropout=0), run_directory / "encoder.safetensors"
    checksum = files.compute_checksum(files.read_arrays(path))
    return Encoder(
        network=module,
        layout=_LAYOUT if isinstance(module, ViT) else FeatureLayout(),
        decode_size=size,
        input_shape=build_input_spec(manifest).get_shape(size),
        weights=SharedWeights(cache.hash_values([settings["backbone"], checksum]), path),
    )


def _convert_token_head(
    manifest: Mapping[str, Any], encoder: Encoder, arrays: Arrays, scales: Arrays
) -> ProbeModel:
    """Converts a linear head on three neighbor-averaged summary tokens and on the grid tokens."""
    (token_count, token_dim), target_count = manifest["shape"], len(manifest["target_names"])
    kernel = arrays["head/params/linear/kernel"][..., :target_count]
    bias = arrays["head/params/linear/bias"][..., :target_count]
    if manifest["networks"] > 1:
        kernel, bias = kernel.mean(0), bias.mean(0)
    summary_dim = min(token_count, 3) * token_dim
    grid_variance = manifest["model"]["grid_weight"] / max(len(kernel) - summary_dim, 1)
    weights = np.concatenate(
        [kernel[:summary_dim] * summary_dim**-0.5, kernel[summary_dim:] * grid_variance**0.5]
    )
    references = arrays.get("backbone/pool/summaries", np.empty(0))
    neighbor_count = min(manifest["model"]["neighbors"], len(references) // _ROWS_PER_NEIGHBOR)
    terms = []
    if neighbor_count:
        values = (1 - _SELF_WEIGHT) * references.astype(np.float32) @ weights[:summary_dim]
        terms.append(
            KnnKernel(
                references, values, neighbor_count, _DUPLICATE_THRESHOLD, margin_weighted=False
            )
        )
        weights[:summary_dim] *= _SELF_WEIGHT
    ones = np.ones(target_count)
    target_transform = InversePowerTransform(
        scales.get("target_shift", 0 * ones),
        scales.get("target_scale", ones),
        power=np.where(scales.get("target_root", ones < 0), 0.5, 1),
        upper_bound=1e30 * ones,
    )
    return ProbeModel(
        input_featurizers=(encoder,),
        feature_mean=scales.get("input_shift", np.zeros(len(kernel), np.float32)).reshape(-1),
        feature_std=scales.get("input_scale", np.ones(len(kernel), np.float32)).reshape(-1),
        weights=weights,
        bias=bias,
        terms=tuple(terms),
        target_transform=None if TASKS[manifest["task"]].is_distribution else target_transform,
    )


def load_model(run_directory: Path, step: int, backbone: nn.Module | None = None) -> Model:
    """Loads a model of format 1.

    Args:
      run_directory: The run, or its `teacher` subdirectory.
      step: The step of the checkpoint.
      backbone: The module that was passed to `train` as `backbone`, if any.

    Returns:
      A current model with the same predictions.
    """
    manifest = files.read_json(run_directory / "model.json")
    settings, task = manifest["model"], TASKS[manifest["task"]]
    arrays = read_item(run_directory / f"checkpoints/{step}/model")
    frozen = files.read_arrays(run_directory / "fixed.safetensors")
    scale_names = [name for name in frozen if name.startswith("scales/")]
    scales = {name.removeprefix("scales/"): frozen.pop(name) for name in scale_names}
    featurizer = _build_featurizer(run_directory, manifest, scales)
    if manifest["solver"]:
        if "x" in arrays:
            arrays |= KNN().solve(SolverInputs(arrays["x"], arrays["d"], np.empty(0), 0))
        solver_name, solver_settings = manifest["solver"]
        return SolverModel(featurizer, SOLVERS[solver_name](**solver_settings), arrays)
    if settings["cached"]:
        return _convert_token_head(manifest, featurizer, arrays | frozen, scales)
    if settings["backbone"] != "own":
        backbone = _build_module(settings, manifest["dropout"])
    if backbone is None:
        raise UserError(
            f"backbone is None, but {run_directory} was trained with a user-provided backbone."
            " Pass it again: load(workdir, backbone=...)."
        )
    network = BackboneWithHead(
        backbone=backbone,
        target_count=len(manifest["target_names"]),
        outputs_per_target=manifest["outputs"],
        network_count=manifest["networks"],
        dropout=manifest["dropout"],
    )
    target_scaler = None
    if "target_shift" in scales:
        target_scaler = TargetScaler(
            offset=scales["target_shift"],
            scale=scales["target_scale"],
            sqrt_mask=scales["target_root"],
        )
    student = NetworkModel(
        featurizer=featurizer,
        network=network,
        task=task,
        variables=arrays,
        frozen_variables=frozen,
        target_scaler=target_scaler,
    )
    if settings["teacher"] == "none":
        return student
    teacher_directory = run_directory / "teacher"
    return TeacherStudentEnsemble(
        task=task,
        teacher=load_model(teacher_directory, CheckpointStore(teacher_directory).list_steps()[-1]),
        student=student,
        student_weight=files.read_json(run_directory / "blend.json")["student_share"],
    )

"""Stores models and calibrations as a JSON spec and a safetensors file."""

import os
from pathlib import Path
from typing import Any

import flax.linen as nn

from rankmatch_jax.diagnostics.conformal import ConformalCalibration
from rankmatch_jax.diagnostics.ood import OodDetector
from rankmatch_jax.learners.solvers import SOLVERS
from rankmatch_jax.learners.solvers.learner import SolverModel
from rankmatch_jax.models import base, encoder, ensemble, featurizers, kernels, network, probe
from rankmatch_jax.models.input_imputer import InputImputer
from rankmatch_jax.models.lora import LoraModel
from rankmatch_jax.models.named_input import NamedInput
from rankmatch_jax.models.serialization import Codec
from rankmatch_jax.models.student import StudentModel
from rankmatch_jax.models.volumes import CoarseVoxels, VolumeSlices
from rankmatch_jax.networks import head, resnet, small, vit, wide_resnet
from rankmatch_jax.storage.manifest import FORMAT_VERSION
from rankmatch_jax.utils import files

# The keys are the `kind` values in stored specs, so they never change.
SERIALIZABLE_CLASSES: dict[str, type] = SOLVERS | {
    "blend": ensemble.TeacherStudentEnsemble,
    "student": StudentModel,
    "holdout": ensemble.Holdout,
    "solved": SolverModel,
    "network": network.NetworkModel,
    "lora": LoraModel,
    "target_scale": network.TargetScaler,
    "probe": probe.ProbeModel,
    "neighbors": kernels.KnnKernel,
    "bumps": kernels.MaternKernel,
    "ramps": kernels.PiecewiseLinearKernel,
    "ranges": probe.BinnedRegressionHead,
    "scale": probe.InversePowerTransform,
    "medians": probe.MedianCalibration,
    "presence": base.InputPresence,
    "pixels": featurizers.ImageResizer,
    "vectors": featurizers.VectorScaler,
    "encoder": encoder.Encoder,
    "input_imputer": InputImputer,
    "named_input": NamedInput,
    "volume_slices": VolumeSlices,
    "coarse_voxels": CoarseVoxels,
    "layout": encoder.FeatureLayout,
    "headed": head.BackboneWithHead,
    "resnet": resnet.ResNet,
    "wide_resnet": wide_resnet.WideResNet,
    "vit": vit.ViT,
    "blocks": vit.TransformerConfig,
    "cnn": small.CNN,
    "mlp": small.MLP,
    "intervals": ConformalCalibration,
    "familiarity": OodDetector,
}


class ObjectStore:
    """Saves and loads the serializable objects of one run.

    Args:
      run_directory: The directory of the run's `encoder-*.safetensors` files.
      backbone: The module that was passed to `train` as `backbone`, if any.
    """

    def __init__(self, run_directory: Path, backbone: nn.Module | None = None) -> None:
        self.run_directory, self.backbone = run_directory, backbone
        self._weights: dict[str, encoder.SharedWeights] = {}
        self._codec = Codec(
            classes=SERIALIZABLE_CLASSES, user_backbone=backbone, open_weights=self._open_weights
        )

    def _get_weights_path(self, name: str) -> Path:
        return self.run_directory / f"encoder-{Path(name).name}.safetensors"

    def _open_weights(self, name: str) -> encoder.SharedWeights:
        if name not in self._weights:
            weights = encoder.SharedWeights(name, self._get_weights_path(name))
            _ = weights.arrays  # Raises now if the file is corrupt.
            self._weights[name] = weights
        return self._weights[name]

    def _save_weights(self, weights: encoder.SharedWeights) -> None:
        """Hard-links the weights into the run, or copies them if the file system cannot."""
        if weights.name not in self._weights:
            with files.write_atomically(self._get_weights_path(weights.name)) as temporary_path:
                try:
                    os.link(weights.file, temporary_path)
                except OSError:
                    files.write_arrays(temporary_path, weights.arrays)
            self._weights[weights.name] = weights

    def save_object(self, path: Path, obj: Any, **metadata: Any) -> None:
        """Writes `obj` to `PATH.safetensors` and then `PATH.json`, which also gets `metadata`."""
        arrays: dict[str, Any] = {}
        spec = self._codec.serialize(obj, arrays)
        for name, value in list(arrays.items()):
            if isinstance(value, encoder.SharedWeights):
                self._save_weights(arrays.pop(name))
        files.write_arrays(path.with_suffix(".safetensors"), arrays)
        content = {"format_version": FORMAT_VERSION, "spec": spec, **metadata}
        files.write_json(path.with_suffix(".json"), content)

    def _get_spec(self, content: dict[str, Any]) -> Any:
        return content["spec"]

    def load_object(self, path: Path) -> Any:
        """Returns the object that `save_object` wrote to `path`, or raises `CorruptFileError`."""
        spec_path = path.with_suffix(".json")
        if not spec_path.exists():
            raise files.CorruptFileError(f"{spec_path} is missing.")
        content = files.read_json(spec_path)
        arrays = files.read_arrays(path.with_suffix(".safetensors"))
        try:
            return self._codec.deserialize(self._get_spec(content), arrays)
        except (KeyError, TypeError) as error:
            raise files.CorruptFileError(f"{spec_path} is corrupt: {error!r}.") from error

"""The learner that trains a network on the objective of a method."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rankmatch_jax.data.decoding.input_spec import METADATA_INPUT, MultiInputSpec
from rankmatch_jax.data.samples import Inputs, Samples
from rankmatch_jax.learners.augmentation_selection import disable_augmentations, select_by_pixels
from rankmatch_jax.learners.learner import FitRequest, Learner
from rankmatch_jax.learners.lora import LoraInitializer
from rankmatch_jax.learners.metadata_scaling import fit_metadata_scaler
from rankmatch_jax.methods import Method
from rankmatch_jax.methods.distillation import DistillationMethod
from rankmatch_jax.methods.interface import has_unlabeled_view
from rankmatch_jax.methods.unlabeled_scaling import UnlabeledScaling
from rankmatch_jax.models.base import Model
from rankmatch_jax.models.batching import predict_dataset
from rankmatch_jax.models.featurizers import ImageResizer, fit_vector_scaler
from rankmatch_jax.models.lora import LoraModel
from rankmatch_jax.models.network import NetworkModel, fit_target_scaler
from rankmatch_jax.networks.head import HEAD_BIAS_PATH, BackboneWithHead, flatten_variables
from rankmatch_jax.networks.multi_input import MultiInput
from rankmatch_jax.networks.registry import Backbone, Variables, infer_shapes
from rankmatch_jax.training import loop
from rankmatch_jax.training.batching import ErrorHandler, RunId, group_runs, map_runs, raise_error
from rankmatch_jax.training.config import AugmentConfig, TrainConfig
from rankmatch_jax.training.optimizer import make_hyperparameters
from rankmatch_jax.training.parameter_labels import split_frozen_variables
from rankmatch_jax.training.recorder import Checkpoint, TrainingRecorder
from rankmatch_jax.training.sampler import Sampler
from rankmatch_jax.training.sharding import BATCH_AXIS, make_mesh
from rankmatch_jax.training.state import create_train_state
from rankmatch_jax.training.step import StaticStepConfig, StepInputs
from rankmatch_jax.utils.cache import ArraySource
from rankmatch_jax.utils.errors import UserError


@dataclasses.dataclass(frozen=True)
class PreprocessingConfig:
    """The keys under `data` that control how a network's inputs and targets are scaled and held."""

    scale_inputs: bool = True
    scale_targets: bool = True
    compress_targets: bool = False
    memory_gb: float = 1.5


@dataclasses.dataclass(frozen=True)
class TrainingPhase:
    """Consecutive steps of one run with the same data and the same loss.

    Attributes:
      checkpoint: The network and the state to continue from; None to initialize the network.
      teacher: Its predictions for the unlabeled rows are the targets of a distillation loss.
      distillation_weight: The weight of that loss.
      excluded_indices: Rows of `samples` that are not trained on.
      stop_step: The last step; None for `train.steps`.
    """

    learner: "NetworkLearner"
    samples: Samples
    recorder: TrainingRecorder = TrainingRecorder()
    checkpoint: Checkpoint | None = None
    teacher: Model | None = None
    distillation_weight: float = 0.0
    excluded_indices: Sequence[int] | np.ndarray = ()
    stop_step: int | None = None


def train_phases(
    phases: Mapping[RunId, TrainingPhase], on_error: ErrorHandler
) -> dict[RunId, Checkpoint]:
    """Trains phases, vmapping compatible ones, and returns each successful last checkpoint."""
    checkpoints, pending_phases = {}, {}
    for run_id, phase in phases.items():
        stop_step = phase.stop_step or phase.learner.train_config.steps
        if phase.checkpoint and phase.checkpoint.step >= stop_step:
            checkpoints[run_id] = phase.checkpoint
        else:
            pending_phases[run_id] = phase
    jobs = map_runs(
        lambda phase: phase.learner.create_job(phase), pending_phases, on_error=on_error
    )
    for group in group_runs(jobs, loop.TrainingJob.get_batching_key).values():
        checkpoints |= loop.run_training(group, on_error)
    return checkpoints


def _compute_prior_logits(samples: Samples) -> np.ndarray:
    """Returns the logits of the smoothed class frequencies of a categorical task, `[targets]`."""
    positives, negatives = ((samples.targets == value).sum(0) + 0.5 for value in (1, 0))
    denominator = positives.mean() if samples.task.is_distribution else negatives
    return np.log(positives / denominator).astype(np.float32)


def _featurize_training_inputs(model: NetworkModel, inputs: Inputs) -> Any:
    """Returns the `[rows, *input_shape]` source of the network's inputs, or a `MultiInput`.

    An absent image gets the pixels of a present one, so that it does not bias batch statistics.
    """
    if not model.input_names:
        features = model.featurizer.featurize(inputs)
        return features.astype(np.float32) if isinstance(features, np.ndarray) else features
    parts, pixels, metadata = [inputs.get_part(name) for name in model.input_names], [], None
    for part in parts:
        indices, is_present = np.arange(len(part)), part.is_present
        if is_present.any():
            indices[~is_present] = np.resize(indices[is_present], (~is_present).sum())
        pixels.append(model.featurizer.featurize(part[indices]))
    if model.metadata_scaler:
        metadata = model.metadata_scaler(inputs.get_part(METADATA_INPUT).values).astype(np.float32)
    is_present = np.stack([part.is_present for part in parts], axis=1)
    return MultiInput(pixels=tuple(pixels), is_present=is_present, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class NetworkLearner(Learner):
    """Trains a backbone with a linear head. The fitted model has the EMA of the variables.

    Attributes:
      resizer: Resizes images or volumes to the network's input size; None for vectors.
      head_init_std: The standard deviation of the head's initial kernel.
      load_initial_model: Returns the network of `model.init`, with its head if that is reused.
      checked_augmentations: The keys under `augment` to disable if they change the targets.
      slice_volumes: Whether the backbone is 2D, and reads slices along the three axes of volumes.
      lora_rank: If positive, the backbone is a frozen ViT, and adapters of this rank are trained.
    """

    method: Method
    backbone: Backbone
    train_config: TrainConfig
    augment_config: AugmentConfig = AugmentConfig()
    preprocessing: PreprocessingConfig = PreprocessingConfig()
    resizer: ImageResizer | None = None
    seed: int = 1
    head_init_std: float | None = None
    load_initial_model: Callable[[], NetworkModel] | None = None
    checked_augmentations: tuple[str, ...] = ()
    slice_volumes: bool = False
    lora_rank: int = 0

    @property
    def uses_unlabeled(self) -> bool:
        return has_unlabeled_view(self.method)

    def fit(self, samples: Samples) -> Model:
        return self.fit_batched({0: FitRequest(self, samples)}, raise_error)[0]

    @classmethod
    def fit_batched(
        cls, requests: Mapping[RunId, FitRequest], on_error: ErrorHandler
    ) -> dict[RunId, Model]:
        phases = {
            run_id: TrainingPhase(learner, samples, recorder, recorder.restore_checkpoint())
            for run_id, (learner, samples, recorder) in requests.items()
        }
        checkpoints = train_phases(phases, on_error)
        return {run_id: checkpoint.model for run_id, checkpoint in checkpoints.items()}

    def _load_initial_variables(
        self,
        model: NetworkModel | None,
        network: BackboneWithHead,
        shape: tuple[int, ...],
        input_names: tuple[str, ...],
    ) -> Variables:
        """Returns the variables of `model`, from `model.init`, or else pretrained ones to train."""
        if model is None:
            if self.lora_rank or not self.backbone.weights:
                return {}
            return flatten_variables({"backbone": self.backbone.load_pretrained_variables(shape)})
        if isinstance(model, LoraModel):
            model = model.merged_model
        variables = model.frozen_variables | model.network.select_member(model.variables, 0)
        expected = flatten_variables({"backbone": infer_shapes(network.backbone, shape)[1]})
        for path, variable in expected.items():
            actual_shape = variables[path].shape if path in variables else None
            if actual_shape != variable.shape:
                actual = "is missing" if actual_shape is None else f"has shape {actual_shape}"
                raise UserError(
                    f"model.init is incompatible with model.backbone={self.backbone.name!r}:"
                    f" variable {path} {actual}, expected shape {variable.shape}."
                )
        # A model does not store the names of its metadata columns, which may have changed.
        has_same_inputs = model.input_names == input_names and not (
            model.network.metadata_dim or network.metadata_dim
        )
        if (
            has_same_inputs
            and model.network.slice_volumes == network.slice_volumes
            and model.network.outputs_per_target == network.outputs_per_target
        ):
            return variables
        return {path: variables[path] for path in expected}

    def initialize_model(self, samples: Samples) -> NetworkModel:
        """Returns the untrained model, with scalers fitted to the inputs and labeled targets."""
        plan, preprocessing, inputs = self.method.plan(), self.preprocessing, samples.inputs
        spec, metadata_scaler = inputs.input_spec, None
        input_names = tuple(spec.spatial_parts) if isinstance(spec, MultiInputSpec) else ()
        if METADATA_INPUT in spec.parts:
            metadata = inputs.get_part(METADATA_INPUT).values
            metadata_scaler = fit_metadata_scaler(metadata, samples.targets)
        network = BackboneWithHead(
            backbone=self.backbone.replace_fields(dropout=plan.dropout).module,
            target_count=len(samples.target_names),
            outputs_per_target=plan.outputs,
            network_count=plan.networks,
            dropout=plan.dropout,
            slice_volumes=self.slice_volumes,
            multi_input_count=len(input_names),
            metadata_dim=metadata_scaler.feature_dim if metadata_scaler else 0,
        )
        shape = network.get_backbone_shape(
            [part.get_shape(self.resizer.size) for part in spec.spatial_parts.values()]
            if self.resizer
            else [inputs.values.shape[1:]]
        )
        initial_model = self.load_initial_model() if self.load_initial_model else None
        pretrained = self._load_initial_variables(initial_model, network, shape, input_names)
        create_model: Callable[..., NetworkModel] = NetworkModel
        adapters: list[Variables] = []
        if self.lora_rank:
            weights, adapters = LoraInitializer(
                backbone=self.backbone,
                network=network,
                input_shape=shape,
                rank=self.lora_rank,
                seed=self.seed,
            ).initialize_backbone(initial_model, pretrained)
            pretrained = {path: x for path, x in pretrained.items() if path.startswith("head/")}
            create_model = functools.partial(LoraModel, weights=weights)
        variables = network.initialize_variables(
            shape, self.seed, self.head_init_std, pretrained, adapters
        )
        if samples.task.is_categorical and HEAD_BIAS_PATH not in pretrained:
            bias = np.array(variables[HEAD_BIAS_PATH])
            bias[..., : network.target_count] = _compute_prior_logits(samples)
            variables[HEAD_BIAS_PATH] = bias
        variables, frozen_variables = split_frozen_variables(network, variables)
        target_scaler, augmentations = None, {}
        if samples.task.is_regression and preprocessing.scale_targets:
            target_scaler = fit_target_scaler(
                samples.targets[samples.labeled], plan.unit_targets, preprocessing.compress_targets
            )
        if self.resizer and self.checked_augmentations:
            augmentations = select_by_pixels(
                samples, self.resizer, self.augment_config, self.checked_augmentations
            )
        return create_model(
            featurizer=self.resizer or fit_vector_scaler(inputs.values, preprocessing.scale_inputs),
            network=network,
            task=samples.task,
            variables=variables,
            frozen_variables=frozen_variables,
            target_scaler=target_scaler,
            augmentations=augmentations,
            input_names=input_names,
            metadata_scaler=metadata_scaler,
        )

    def _make_sharding(self) -> tuple[Mesh, NamedSharding | None]:
        """Returns the mesh and the batch sharding. A full batch is replicated on every device."""
        config, batch_sizes = self.train_config, {}
        if config.batch_size:
            batch_sizes["train.batch_size"] = config.batch_size
            if self.uses_unlabeled:
                batch_sizes["train.unlabeled_batch_size"] = config.unlabeled_batch_size
        mesh = make_mesh(batch_sizes)
        is_sharded = batch_sizes and mesh.size > 1
        return mesh, NamedSharding(mesh, PartitionSpec(BATCH_AXIS)) if is_sharded else None

    def _load_training_data(
        self, phase: TrainingPhase, model: NetworkModel
    ) -> tuple[ArraySource | MultiInput, Sampler]:
        """Returns the inputs and their sampler. Without unlabeled rows, labeled ones are reused."""
        config, samples, teacher = self.train_config, phase.samples, phase.teacher
        labeled = np.setdiff1d(samples.labeled, phase.excluded_indices)
        unlabeled = np.setdiff1d(samples.unlabeled, phase.excluded_indices)
        if not len(unlabeled) or not self.uses_unlabeled:
            unlabeled = labeled
        # Excluded rows are loaded too, so that all phases share one compiled step.
        loaded_indices = np.arange(len(samples)) if self.uses_unlabeled else samples.labeled
        inputs = _featurize_training_inputs(model, samples.inputs[loaded_indices])
        byte_count = sum(x.nbytes for x in jax.tree.leaves(inputs))
        fits_in_memory = byte_count <= self.preprocessing.memory_gb * 2**30
        # With several processes, each reads its shards from disk instead.
        if self.resizer and fits_in_memory and jax.process_count() == 1:
            inputs = jax.tree.map(lambda x: x[np.arange(len(x))], inputs)

        def scale_targets(targets: np.ndarray) -> np.ndarray:
            scaler = model.target_scaler
            return (scaler.transform(targets) if scaler else targets).astype(np.float32)

        teacher_predictions = None
        if teacher and self.uses_unlabeled:
            predictions = predict_dataset(teacher, samples.inputs[unlabeled], teacher.predict_mean)
            teacher_predictions = scale_targets(predictions)
        return inputs, Sampler(
            labeled_indices=np.searchsorted(loaded_indices, labeled).astype(np.int32),
            targets=scale_targets(samples.targets[labeled]),
            unlabeled_indices=np.searchsorted(loaded_indices, unlabeled).astype(np.int32),
            batch_size=config.batch_size,
            unlabeled_batch_size=config.unlabeled_batch_size if self.uses_unlabeled else 0,
            unlabeled_start_step=round(config.supervised_fraction * config.steps),
            seed=self.seed,
            teacher_predictions=teacher_predictions,
        )

    def _make_step_inputs(
        self, model: NetworkModel, sampler: Sampler, distillation_weight: float
    ) -> StepInputs:
        config = self.train_config
        label_count = len(sampler.labeled_indices)
        if not (model.task.is_distribution or model.task.is_regression):
            label_count *= model.network.target_count  # The loss is a mean over independent tags.
        hyperparameters = make_hyperparameters(config, label_count)
        method: Any = UnlabeledScaling(method=self.method, weight=config.unlabeled_weight)
        if sampler.teacher_predictions is not None:
            # The weight assumes regression targets of unit variance.
            if self.method.plan().unit_targets and not model.task.is_categorical:
                distillation_weight /= max(float(np.nanvar(sampler.targets, axis=0).mean()), 1e-3)
            method = DistillationMethod(method, distillation_weight)
        frozen_variables = model.frozen_variables
        if isinstance(model, LoraModel):
            frozen_variables = model.get_training_weights()
        return StepInputs(
            seed=np.uint32(self.seed),
            total_steps=np.int32(config.steps),
            unlabeled_start_step=np.int32(sampler.unlabeled_start_step),
            method=jax.tree.map(np.float32, method),
            hyperparameters=jax.tree.map(np.float32, hyperparameters),
            frozen_variables=frozen_variables,
        )

    def create_job(self, phase: TrainingPhase) -> loop.TrainingJob:
        """Loads the data of `phase`, and initializes or restores its train state."""
        samples, checkpoint = phase.samples, phase.checkpoint
        if checkpoint and checkpoint.state:
            model: Any = checkpoint.model
        else:
            model = self.initialize_model(
                samples.mask_labels(np.array(phase.excluded_indices, int))
            )
        inputs, sampler = self._load_training_data(phase, model)
        step_inputs = self._make_step_inputs(model, sampler, phase.distillation_weight)

        create_method_state, method_state = self.method.plan().state, None
        if create_method_state:
            unlabeled_count = len(sampler.unlabeled_indices)
            method_state = create_method_state(np.nan_to_num(sampler.targets), unlabeled_count)
        state = create_train_state(
            model.network, step_inputs.hyperparameters, model.variables, method_state
        )

        mesh, sharding = self._make_sharding()
        job = loop.TrainingJob(
            name=type(self.method).__name__,
            model=model,
            train_config=self.train_config,
            step_config=StaticStepConfig(
                network=model.network,
                task=model.task,
                input_spec=samples.inputs.input_spec,
                augment_config=disable_augmentations(self.augment_config, model.augmentations),
                schedule=self.train_config.schedule,
                sharding=sharding,
            ),
            mesh=mesh,
            inputs=inputs,
            sampler=sampler,
            step_inputs=step_inputs,
            state=state,
            stop_step=phase.stop_step or self.train_config.steps,
            recorder=phase.recorder,
        )
        return job.resume_from(checkpoint) if checkpoint and checkpoint.state else job

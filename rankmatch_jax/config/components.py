"""The inputs of config resolution, and the classes and backbones that config values name."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn

from rankmatch_jax.config import schema
from rankmatch_jax.config.recipes import PROBE
from rankmatch_jax.config.schema import Settings
from rankmatch_jax.data.decoding.input_spec import INPUT_SPECS, ImageSpec, VectorSpec, VolumeSpec
from rankmatch_jax.learners.learner import Learner
from rankmatch_jax.learners.probe import GaussianProcessProbe
from rankmatch_jax.learners.solvers.base import Solver
from rankmatch_jax.models.network import NetworkModel
from rankmatch_jax.networks import registry
from rankmatch_jax.networks.registry import Backbone
from rankmatch_jax.tasks import Task
from rankmatch_jax.utils import plugins
from rankmatch_jax.utils.errors import UserError, look_up_option

# The config value of a method, backbone or dataset that was passed as a Python object.
USER_PROVIDED = "own"


class DatasetInfo(NamedTuple):
    """The properties of a dataset on which a resolved config depends."""

    task: Task
    modality: str
    labeled_count: int = 0
    unlabeled_count: int = 0

    @property
    def is_vector(self) -> bool:
        return INPUT_SPECS[self.modality] is VectorSpec

    @property
    def is_image(self) -> bool:
        return INPUT_SPECS[self.modality] is ImageSpec

    @property
    def is_volume(self) -> bool:
        return INPUT_SPECS[self.modality] is VolumeSpec


class UserComponents(NamedTuple):
    """The objects passed to `train`, and a function that loads the network of `model.init`."""

    method: Any = None
    backbone: nn.Module | None = None
    load_initial_model: Callable[[], NetworkModel] | None = None


NO_COMPONENTS = UserComponents()


def find_method_class(name: str, components: UserComponents = NO_COMPONENTS) -> Any:
    """Returns the method, solver or learner class that `method=name` selects."""
    if name == USER_PROVIDED:
        if components.method is None:
            raise UserError(f"method={name} needs an object: pass it to train() as method=...")
        return type(components.method)
    if not plugins.is_plugin(name):
        return look_up_option("method", name, schema.LEARNERS | {PROBE: GaussianProcessProbe})
    cls = plugins.load_plugin(name)
    if isinstance(cls, type) and (issubclass(cls, Learner | Solver) or hasattr(cls, "objective")):
        return cls
    raise UserError(f"method={name} is neither a method with an objective nor a learner.")


def build_method(config: Settings, components: UserComponents = NO_COMPONENTS) -> Any:
    """Returns the user's method or solver object, or builds the one that `config` names."""
    if components.method is not None:
        return components.method
    name = config["method"]
    return schema.build_dataclass(find_method_class(name), plugins.get_config_prefix(name), config)


def find_backbone(config: Settings, components: UserComponents) -> Backbone:
    """Returns the backbone that `model.backbone` and `model.weights` select."""
    name = config["model.backbone"]
    if name == USER_PROVIDED:
        if components.backbone is None:
            raise UserError(
                f"model.backbone={name} needs a module: pass it to train() as backbone=..."
            )
        return Backbone(name=name, module=components.backbone)
    if not plugins.is_plugin(name):
        backbone = registry.find_backbone(name, config["model.weights"])
        return backbone.replace_fields(precision=config.get("model.precision"))
    cls = plugins.load_plugin(name)
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise UserError(f"model.backbone={name} is not a Linen module class.")
    module = schema.build_dataclass(cls, plugins.get_config_prefix(name), config)
    return Backbone(name=name, module=module)


def find_teacher_backbones(config: Settings) -> list[Backbone]:
    """Returns the backbones of `model.teacher`. `model.teacher_weights` applies to the first."""
    first_name, *other_names = (name.strip() for name in config["model.teacher"].split(","))
    backbones = [registry.find_backbone(first_name, config["model.teacher_weights"])]
    backbones += map(registry.find_backbone, other_names)
    return [backbone.replace_fields(precision=config["model.precision"]) for backbone in backbones]

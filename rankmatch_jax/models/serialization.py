"""Converts models to and from a JSON spec and named arrays, without storing code or pickles."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import numpy as np

from rankmatch_jax.models.base import Featurizer, Model
from rankmatch_jax.models.encoder import SharedWeights
from rankmatch_jax.tasks import TASKS, Task
from rankmatch_jax.utils import plugins
from rankmatch_jax.utils.errors import UserError

_USER_BACKBONE_KIND = "given"


@dataclasses.dataclass(frozen=True)
class Codec:
    """Serializes and deserializes dataclasses.

    Attributes:
      classes: The package's classes, by their `kind` in a spec. Others are named `module:Name`.
      user_backbone: The module that was passed to `train` as `backbone`. It is not stored.
      open_weights: Opens shared weights by their name.
    """

    classes: Mapping[str, type]
    user_backbone: nn.Module | None
    open_weights: Callable[[str], SharedWeights]

    def serialize(self, obj: Any, arrays: dict[str, Any], path: str = "model") -> Any:
        """Converts an object to a spec.

        Args:
          obj: A dataclass, array, container or JSON value.
          arrays: Receives the arrays and shared weights in `obj`, by their dotted path.
          path: The dotted path of `obj` itself.

        Returns:
          The JSON spec, which refers to `arrays` by key.
        """
        if isinstance(obj, nn.Module) and type(obj) is type(self.user_backbone):
            return {"kind": _USER_BACKBONE_KIND}
        if isinstance(obj, Task):
            return {"task": obj.name}
        if isinstance(obj, SharedWeights):
            arrays[path] = obj
            return {"weights": obj.name}
        if hasattr(obj, "__array__"):
            arrays[path] = np.asarray(obj)
            return {"array": path}
        if isinstance(obj, tuple | list):
            return [self.serialize(x, arrays, f"{path}.{index}") for index, x in enumerate(obj)]
        if isinstance(obj, Mapping):
            return {"items": {k: self.serialize(x, arrays, f"{path}.{k}") for k, x in obj.items()}}
        if not dataclasses.is_dataclass(obj) or isinstance(obj, type):
            return obj
        kinds = {cls: kind for kind, cls in self.classes.items()}
        kind = kinds.get(type(obj), plugins.get_plugin_name(type(obj)))
        values = {f.name: getattr(obj, f.name) for f in dataclasses.fields(obj) if f.init}
        if isinstance(obj, nn.Module):  # A callable, such as an activation, keeps its default.
            del values["parent"], values["name"]
            values = {name: value for name, value in values.items() if not callable(value)}
        return {"kind": kind, "fields": self.serialize(values, arrays, path)["items"]}

    def deserialize(self, spec: Any, arrays: Mapping[str, np.ndarray]) -> Any:
        """Rebuilds an object from the spec and arrays of `serialize`. Lists become tuples."""
        if isinstance(spec, list):
            return tuple(self.deserialize(item, arrays) for item in spec)
        if not isinstance(spec, dict):
            return spec
        if "task" in spec:
            return TASKS[spec["task"]]
        if "array" in spec:
            return arrays[spec["array"]]
        if "weights" in spec:
            return self.open_weights(spec["weights"])
        if "items" in spec:
            return {name: self.deserialize(item, arrays) for name, item in spec["items"].items()}
        if spec["kind"] == _USER_BACKBONE_KIND:
            if self.user_backbone is None:
                raise UserError(
                    "backbone is None, but the run was trained with a user-provided backbone. Pass"
                    " it again: load(workdir, backbone=...)."
                )
            return self.user_backbone
        cls = self.classes.get(spec["kind"]) or _load_plugin_class(spec["kind"])
        return cls(**self.deserialize({"items": spec["fields"]}, arrays))


def _load_plugin_class(name: str) -> type:
    cls = plugins.load_plugin(name)
    if not (isinstance(cls, type) and issubclass(cls, Model | Featurizer | nn.Module)):
        raise UserError(f"Stored kind '{name}' is not a Model, a Featurizer or a Linen module.")
    return cls

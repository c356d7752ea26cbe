"""`model.json`: the inputs and outputs of a run's model, and what it was trained on."""

import dataclasses
from typing import Any

from rankmatch_jax.data.dataset import FeatureColumn, Modality
from rankmatch_jax.data.decoding.input_spec import InputSpec, VectorSpec, convert_lists_to_tuples
from rankmatch_jax.data.tables.table_schema import TableSchema
from rankmatch_jax.tasks import TASKS, Task

FORMAT_VERSION = 3


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The content of `model.json`. The field names are the file format.

    Attributes:
      task: What the targets mean.
      target_names: The name of each output.
      input_spec: How inputs are decoded, fitted on the training inputs.
      features: The table columns that the feature vectors are built from, if any.
      ratings: The numeric value of each class, if the classes are a rating scale.
      table_schema: The column roles of the training table, if there was one.
      data_digest: A hash of the inputs, labels and splits.
      user_settings: The values that the user or the config file set, by dotted key.
      code_digests: A hash of the code of each user-provided class, by config key.
      format_version: The format in which the run is stored.
    """

    task: Task
    target_names: tuple[str, ...]
    input_spec: InputSpec
    features: tuple[FeatureColumn, ...] = ()
    ratings: tuple[float, ...] = ()
    table_schema: TableSchema | None = None
    data_digest: str = ""
    user_settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    code_digests: dict[str, str] = dataclasses.field(default_factory=dict)
    format_version: int = FORMAT_VERSION

    @property
    def modality(self) -> Modality:
        return self.input_spec.modality

    @property
    def feature_dim(self) -> int:
        """The length of a feature vector or of the metadata; 0 for images or volumes alone."""
        parts = self.input_spec.parts.values()
        return sum(part.feature_dim for part in parts if isinstance(part, VectorSpec))

    @property
    def feature_names(self) -> list[str]:
        """The name of each element of a feature vector."""
        return [name for feature in self.features for name in feature.names]

    def to_json(self) -> dict[str, Any]:
        # The schema's features equal the manifest's, so they are stored once.
        schema = self.table_schema and dataclasses.replace(self.table_schema, features=())
        content = dataclasses.asdict(dataclasses.replace(self, table_schema=schema))
        return content | {"task": self.task.name, "feature_names": self.feature_names}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Manifest":
        fields = convert_lists_to_tuples(content)
        fields.pop("feature_names", None)
        features = tuple(FeatureColumn(*feature) for feature in fields["features"])
        schema = fields["table_schema"]
        fields.update(
            task=TASKS[fields["task"]],
            input_spec=InputSpec.from_json(content["input_spec"]),
            features=features,
            table_schema=schema and TableSchema(**schema | {"features": features}),
        )
        return cls(**fields)

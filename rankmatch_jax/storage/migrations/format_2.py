"""Converts format 2 to format 3, which renames the stored fields and train state arrays."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from rankmatch_jax.data.decoding.input_spec import INPUT_SPECS

# Each table maps a name in format 2 to its name in format 3.
_FIELDS_BY_KIND = {
    "blend": {"share": "student_weight", "views": "augmentations"},
    "solved": {"source": "featurizer", "fitted": "params"},
    "network": {
        "source": "featurizer",
        "frozen": "frozen_variables",
        "target_scale": "target_scaler",
    },
    "target_scale": {"shift": "offset", "roots": "sqrt_mask"},
    "probe": {
        "inputs": "input_featurizers",
        "shift": "feature_mean",
        "spread": "feature_std",
        "scale": "target_transform",
        "medians": "median_calibration",
        "held_out": "out_of_fold_predictions",
        "ranges": "binned_head",
    },
    "neighbors": {
        "bank": "reference_features",
        "count": "neighbor_count",
        "same": "duplicate_threshold",
        "tapered": "margin_weighted",
        "start": "start_column",
    },
    "bumps": {"stretch": "inverse_lengthscales", "anchors": "inducing_points"},
    "ramps": {"owners": "column_indices"},
    "ranges": {"centres": "bin_centers", "shares": "blend_weights"},
    "scale": {"shift": "offset", "ceiling": "upper_bound"},
    "medians": {"base": "intercept", "steps": "correction"},
    "pixels": {"decoded": "decode_size"},
    "vectors": {
        "usual": "imputed_value",
        "low": "lower_bound",
        "high": "upper_bound",
        "shift": "offset",
    },
    "encoder": {"decoded": "decode_size", "shape": "input_shape", "half": "use_float16"},
    "layout": {
        "means": "mean_blocks",
        "deviations": "std_blocks",
        "grids": "grid_blocks",
        "grid_side": "grid_size",
        "grid_width": "grid_channel_count",
    },
    "headed": {
        "targets": "target_count",
        "outputs": "outputs_per_target",
        "count": "network_count",
    },
    "resnet": {"blocks": "stage_sizes", "frozen": "frozen_layer_count"},
    "vit": {
        "blocks": "config",
        "patch": "patch_size",
        "registers": "register_count",
        "frozen": "frozen_layer_count",
    },
    "blocks": {"width": "hidden_dim", "heads": "head_count", "hidden": "mlp_dim"},
    "intervals": {
        "centre": "prediction_mean",
        "scale": "prediction_std",
        "errors": "residuals",
        "floor": "lower_bound",
    },
    "familiarity": {
        "shift": "mean",
        "spread": "std",
        "bank": "reference_features",
        "reach": "threshold",
    },
}
_MANIFEST_FIELDS = {
    "decoding": "input_spec",
    "reading": "table_schema",
    "data": "data_digest",
    "given": "user_settings",
    "code": "code_digests",
}
_INPUT_SPEC_FIELDS = {
    "integers": "integer_window",
    "floats": "float_window",
    "box": "field_of_view_mm",
    "each_scan": "normalize_per_scan",
    "truncated_ok": "allow_truncated",
}
_TABLE_SCHEMA_FIELDS = {"single": "column_by_role"}
# The first component of an array's name in the train state.
_STATE_PREFIXES = {
    "count": "opt_state/adam/count",
    "mu": "opt_state/adam/mu",
    "nu": "opt_state/adam/nu",
    "method": "method_state",
}


def _rename_keys(fields: Mapping[str, Any], new_names: Mapping[str, str]) -> dict[str, Any]:
    return {new_names.get(name, name): value for name, value in fields.items()}


def _migrate_spec(spec: Any) -> Any:
    if isinstance(spec, list):
        return [_migrate_spec(item) for item in spec]
    if not isinstance(spec, dict):
        return spec
    if "items" in spec:
        return {"items": {name: _migrate_spec(item) for name, item in spec["items"].items()}}
    if "fields" not in spec:
        return spec
    fields = {name: _migrate_spec(value) for name, value in spec["fields"].items()}
    if spec["kind"] in _FIELDS_BY_KIND and "task" in fields:
        fields["task"] = {"task": fields["task"]}
    return spec | {"fields": _rename_keys(fields, _FIELDS_BY_KIND.get(spec["kind"], {}))}


def migrate_object(content: dict[str, Any]) -> dict[str, Any]:
    """Returns the JSON content of a stored object in format 3. Format 2 stored no version in it."""
    if "format_version" in content:
        return content
    return {"format_version": 3, **content, "spec": _migrate_spec(content["spec"])}


def migrate_state(state: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns a train state with the array names of format 3, which it leaves unchanged."""
    migrated = {}
    for name, array in state.items():
        prefix, separator, suffix = name.partition("/")
        migrated[_STATE_PREFIXES.get(prefix, prefix) + separator + suffix] = array
    return migrated


def select_input_spec_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `fields` that apply to their modality. Earlier formats stored them all."""
    names = {field.name for field in dataclasses.fields(INPUT_SPECS[fields["modality"]])}
    return {name: value for name, value in ({"version": 1} | dict(fields)).items() if name in names}


def migrate_manifest(content: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of a run's `model.json` in format 3."""
    fields = _rename_keys(content, _MANIFEST_FIELDS)
    input_spec = _rename_keys(fields["input_spec"], _INPUT_SPEC_FIELDS)
    input_spec |= {"modality": fields.pop("kind"), "feature_dim": fields.pop("width")}
    table_schema = fields["table_schema"]
    return fields | {
        "format_version": 3,
        "input_spec": select_input_spec_fields(input_spec),
        "table_schema": table_schema and _rename_keys(table_schema, _TABLE_SCHEMA_FIELDS),
    }

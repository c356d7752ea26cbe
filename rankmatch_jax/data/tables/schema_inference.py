"""Assigns one role to each column of a table: from the config if it is set, else from evidence."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from rankmatch_jax.data.config import DataConfig
from rankmatch_jax.data.dataset import FeatureColumn
from rankmatch_jax.data.tables import column_inference as inference
from rankmatch_jax.data.tables import input_inference, path_patterns, pivot, vote_detection
from rankmatch_jax.data.tables.ambiguity import Interpretation, make_ambiguity_error
from rankmatch_jax.data.tables.file_resolver import FileResolver
from rankmatch_jax.data.tables.layout import LAYOUT_VERSION
from rankmatch_jax.data.tables.missing_codes import has_code_as_value
from rankmatch_jax.data.tables.table import Column, Table, get_names, normalize_name
from rankmatch_jax.data.tables.table_schema import NOT_A_TARGET, Role, TableSchema, TargetFormat
from rankmatch_jax.data.tables.target_inference import infer_target_format, select_target_columns
from rankmatch_jax.data.tables.target_values import FORMAT_SPECS
from rankmatch_jax.utils.errors import UserError, format_names


class _ColumnAssigner:
    """Tracks the roles assigned so far, so that each column gets only one."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.unassigned = dict.fromkeys(table.columns)  # An ordered set.
        self.column_by_role: dict[Role, Column] = {}
        self.ignored: dict[str, str] = {}
        self.derived_columns: list[Column] = []
        self.extra_file_columns: list[Column] = []
        self.feature_columns: list[Column] = []

    @property
    def has_files(self) -> bool:
        return "image" in self.column_by_role

    @property
    def sample_keys(self) -> Sequence[object]:
        """For each row, a value that the rows of one sample share."""
        if self.has_files and (others := self.extra_file_columns + self.feature_columns):
            columns = [self.column_by_role["image"], *others]
            return list(zip(*(column.cells for column in columns), strict=True))
        column = self.column_by_role.get("image") or self.column_by_role.get("id")
        return column.cells if column else range(len(self.table))

    @property
    def has_repeated_samples(self) -> bool:
        return len(set(self.sample_keys)) < len(self.table)

    def list_unassigned(self, predicate: Callable[[Column], object]) -> list[Column]:
        return list(filter(predicate, self.unassigned))

    def claim_columns(self, names: Iterable[str]) -> list[Column]:
        """Marks the columns `names` as assigned, and returns them."""
        columns = [self.table[name] for name in names]
        for column in columns:
            if column in self.unassigned:
                del self.unassigned[column]
            elif column.sources and column not in self.derived_columns:
                self.derived_columns.append(column)
            else:
                raise UserError(f"data.* gives the column '{column.name}' two roles; expected one.")
        return columns

    def assign_role(self, role: Role, column: Column | None) -> None:
        if column is not None:
            (self.column_by_role[role],) = self.claim_columns([column.name])

    def assign_first_match(self, role: Role, predicate: Callable[[Column], object]) -> None:
        self.assign_role(role, next(filter(predicate, self.unassigned), None))

    def ignore_columns(self, reason: str, predicate: Callable[[Column], object]) -> None:
        for column in self.claim_columns(get_names(self.list_unassigned(predicate))):
            self.ignored[column.name] = reason


def _assign_file_columns(assigner: _ColumnAssigner, setting: str, is_pattern: bool) -> None:
    names = input_inference.split_file_columns(assigner.table, setting, is_pattern)
    for pattern in names if is_pattern else ():
        if not (placeholders := path_patterns.list_placeholders(pattern)):
            raise UserError(
                f"data.image_pattern is '{pattern}'; expected a path with a column name in braces,"
                " such as {id}/rgb.png."
            )
        for placeholder in placeholders:
            assigner.table[placeholder]  # Raises an error that lists the columns.
    assigner.column_by_role["image"], *assigner.extra_file_columns = assigner.claim_columns(names)


def _assign_configured_roles(assigner: _ColumnAssigner, config: DataConfig) -> None:
    assigner.feature_columns = assigner.claim_columns(config.feature_columns)
    if config.image_pattern is not None:
        _assign_file_columns(assigner, config.image_pattern, is_pattern=True)
    elif config.image_column is not None and normalize_name(config.image_column) != "none":
        _assign_file_columns(assigner, config.image_column, is_pattern=False)
    name_by_role: dict[Role, str | None] = {
        "split": config.split_column,
        "group": config.group_column,
        "rater": config.rater_column,
    }
    for role, name in name_by_role.items():
        if name is not None and normalize_name(name) != "none":
            assigner.assign_role(role, assigner.table[name])


def _assign_inputs(assigner: _ColumnAssigner, config: DataConfig, resolver: FileResolver) -> None:
    """Assigns the file and id columns. Raises an error if the table needs files but names none."""
    table = assigner.table
    is_inferred = config.image_pattern is None and config.image_column is None
    if is_inferred:
        file_column = input_inference.find_file_column(assigner.unassigned, resolver)
        assigner.assign_role("image", file_column)
    if assigner.has_files:
        if config.image_pattern is None:
            input_inference.check_unique_files(assigner.column_by_role["image"], resolver)
    elif is_inferred and resolver.search_directory is not None:
        for column in assigner.unassigned:
            input_inference.check_unique_files(column, resolver)
        raise UserError(
            f"No column of {table.name} names files in data.dir={resolver.search_directory}. Set"
            " --config.data.image_column, or unset data.dir for a table of features."
            + table.describe_encoding()
        )
    elif not config.targets and not config.raters:
        raise UserError(
            f"No column of {table.name} names files. For images, set --config.data.dir to their"
            " directory; for a table of features, set --config.data.targets."
            f" The columns are: {format_names(get_names(table.columns), 30)}."
        )
    id_candidates = assigner.list_unassigned(
        lambda column: not assigner.has_files or normalize_name(column.name) in ("id", "")
    )
    assigner.assign_role("id", input_inference.find_id_column(id_candidates))


def _find_subject_column(assigner: _ColumnAssigner, has_targets: bool) -> Column | None:
    """Returns a subject's or, with the targets known, any id column that groups the samples."""
    candidates = assigner.list_unassigned(
        lambda c: inference.is_subject_name(c.name) and (has_targets or c.parse_errors)
    )
    candidates += assigner.list_unassigned(lambda c: has_targets and inference.is_id_name(c.name))
    for column in candidates:
        counts = inference.count_values_per_sample(column, assigner.sample_keys)
        spans_samples = set(counts) == {1} and len(counts) > len(column.unique_values)
        if spans_samples and not inference.has_too_few_groups(column, assigner.sample_keys):
            return column
    return None


def _find_group_column(assigner: _ColumnAssigner, has_targets: bool) -> Column | None:
    """Returns the group column. Raises an ambiguity error if `group` may be a cohort or a class."""
    column = assigner.table.find_column("group")
    if column is None or column not in assigner.unassigned:
        return _find_subject_column(assigner, has_targets)
    numeric_columns = assigner.list_unassigned(lambda c: c.is_numeric)
    others = [c for c in numeric_columns if c is not column]
    may_hold_votes = not has_targets and vote_detection.is_plausible_vote_column(column, others)
    if not may_hold_votes and not inference.has_too_few_groups(column, assigner.sample_keys):
        return column
    options: list[Interpretation] = []
    if not assigner.has_files:
        options.append(("it is a feature", {"group_column": "none"}))
    elif may_hold_votes:
        names = get_names(numeric_columns)
        options.append(("it holds votes", {"targets": names, "task": "distribution"}))
    options.append(("it is ignored", {"ignore": [*assigner.ignored, column.name]}))
    options.append(("each group stays within one split", {"group_column": column.name}))
    raise make_ambiguity_error(
        f"The column '{column.name}' has {len(column.unique_values)} distinct values, such as"
        f" {format_names(column.unique_values, 3)}, so it may be a cohort or a class.",
        options,
    )


def _assign_metadata_roles(assigner: _ColumnAssigner, config: DataConfig) -> None:
    """Infers the split, status, rater and group columns, and ignores notes and row indices."""
    if config.split_column is None:
        columns = assigner.list_unassigned(inference.is_split_column)
        if len(columns) > 1:
            raise make_ambiguity_error(
                "Cannot infer data.split_column: several columns hold split names.",
                [(f"'{c.name}' is the split", {"split_column": c.name}) for c in columns],
            )
        assigner.assign_role("split", next(iter(columns), None))
    assigner.assign_first_match("status", inference.is_status_column)
    if config.rater_column is None:
        has_answers = any(map(inference.is_answer_name, get_names(assigner.table.columns)))
        expects_rater = has_answers or assigner.has_repeated_samples
        assigner.assign_first_match(
            "rater", lambda c: inference.is_rater_name(c.name) and (expects_rater or c.parse_errors)
        )
    if config.group_column is None:
        has_targets = bool(config.targets or config.raters)
        assigner.assign_role("group", _find_group_column(assigner, has_targets))
    assigner.ignore_columns(
        "notes", lambda c: inference.is_note_name(c.name) and (assigner.has_files or c.parse_errors)
    )
    assigner.ignore_columns("a row index", lambda column: not column.name)
    sources = {name for column in assigner.derived_columns for name in column.sources}
    assigner.ignore_columns("read through a pattern or a JSON field", lambda c: c.name in sources)


def _expand_json_columns(columns: Iterable[Column], is_explicit: bool) -> list[Column]:
    """Replaces each column of JSON objects by its fields, unless it holds a tool's answers.

    `is_explicit` is whether `data.targets` names `columns`; several text fields are then ambiguous.
    """
    expanded = []
    for column in columns:
        fields = list(column.json_fields.values())
        if not fields or any(column.answers):
            fields = [column]
        elif is_explicit and len(fields) > 1 and not all(field.is_numeric for field in fields):
            raise make_ambiguity_error(
                f"The JSON objects in '{column.name}' have several fields.",
                [(f"'{field.name}' is the target", {"targets": [field.name]}) for field in fields],
            )
        expanded += fields
    return expanded


def _claim_pivot_columns(
    assigner: _ColumnAssigner,
    config: DataConfig,
    target_columns: Sequence[Column],
    name_column: Column | None,
) -> list[Column]:
    """Returns the name and value columns of a long table, or [] for a wide table.

    `name_column` is the column whose values `data.targets` lists, if there is one.
    """
    if config.raters or not assigner.has_repeated_samples or len(target_columns) > 1:
        return []
    candidates, sample_keys = assigner.unassigned, assigner.sample_keys
    if name_column is None and all(column.is_numeric for column in target_columns):
        is_count = any(map(pivot.is_vote_count_name, get_names(target_columns)))
        has_vote_counts = is_count and config.task == "distribution"
        name_column = pivot.infer_name_column(candidates, sample_keys, has_vote_counts)
    if name_column is None:
        return []
    value_column = next(iter(target_columns), None)
    value_column = value_column or pivot.find_value_column(candidates, sample_keys)
    if value_column is None:
        return []
    assigner.claim_columns(c.name for c in (name_column, value_column) if c in candidates)
    return [name_column, value_column]


def _infer_pivoted_format(table: Table, schema: TableSchema, config: DataConfig) -> TargetFormat:
    """Returns the format of a long table's targets. Values are votes only on evidence."""
    wide_table, _ = pivot.pivot_table(table, schema)
    columns = [wide_table[name] for name in schema.targets]
    is_count = pivot.is_vote_count_name(schema.pivot_columns[1])
    if config.task is None and not is_count and vote_detection.find_non_vote_reason(columns):
        config = dataclasses.replace(config, task="regression")
    return infer_target_format(columns, config, "rater" in schema.column_by_role)


def _check_repeated_samples(
    assigner: _ColumnAssigner, columns: list[Column], target_format: TargetFormat
) -> None:
    """Raises an ambiguity error if many samples have rows that conflict in the target `columns`."""
    sample_keys = assigner.sample_keys
    if not any(inference.varies_within_samples(column, sample_keys) for column in columns):
        return
    task = FORMAT_SPECS[target_format].task.name
    can_pivot = [pivot.find_value_column([*columns, *assigner.unassigned], sample_keys)] == columns
    candidates = assigner.list_unassigned(lambda c: 2 * len(c.unique_values) <= len(sample_keys))
    candidates = [c for c in candidates if inference.varies_within_samples(c, sample_keys)]
    subject_columns = [c for c in candidates if inference.is_subject_name(c.name)]
    text_columns = [c for c in candidates if not c.is_numeric and c not in subject_columns]
    options: list[Interpretation] = []
    for column in (subject_columns + text_columns or candidates)[:4]:
        if can_pivot and column in text_columns:
            names = pivot.list_target_names(column)
            options.append((f"'{column.name}' names each row's target", {"targets": names}))
        description = f"'{column.name}' names each row's rater, and the rows are combined"
        options.append((description, {"rater_column": column.name, "task": task}))
    if options:
        raise make_ambiguity_error(
            f"Rows of the same sample conflict in {format_names(get_names(columns))}.", options
        )


def _assign_targets(
    assigner: _ColumnAssigner, config: DataConfig, columns: list[Column]
) -> tuple[tuple[str, ...], TargetFormat]:
    """Returns a wide table's target names and format. Selects them if `columns` is empty."""
    has_rater_column = "rater" in assigner.column_by_role
    if not columns:
        candidates = _expand_json_columns(assigner.unassigned, is_explicit=False)
        selected_columns = select_target_columns(candidates, config.task, has_rater_column)
        columns = assigner.claim_columns(get_names(selected_columns))
    target_format = infer_target_format(columns, config, has_rater_column)
    combines_rows = has_rater_column or target_format in ("choices", "ratings", "tags")
    if assigner.has_repeated_samples and not combines_rows:
        _check_repeated_samples(assigner, columns, target_format)
    return tuple(get_names(columns)), target_format


def _assign_features(assigner: _ColumnAssigner) -> tuple[FeatureColumn, ...]:
    """Returns the features among the unassigned columns, and ignores the others."""
    if assigner.has_files:
        assigner.ignore_columns(NOT_A_TARGET, lambda column: True)
        return tuple(map(input_inference.make_metadata_feature, assigner.feature_columns))
    if assigner.feature_columns:
        assigner.ignore_columns("not in data.feature_columns", lambda column: True)
        return tuple(map(input_inference.make_feature_column, assigner.feature_columns))
    features = []
    for column in assigner.unassigned:
        if reason := input_inference.find_non_feature_reason(column):
            assigner.ignored[column.name] = reason
        else:
            features.append(input_inference.make_feature_column(column))
    if not features:
        raise UserError(f"{assigner.table.name} has no file column and no feature column.")
    return tuple(features)


def infer_table_schema(table: Table, config: DataConfig, resolver: FileResolver) -> TableSchema:
    """Assigns a role to each column.

    Args:
      table: The table, with the tokens of `data.missing` already added.
      config: The user's settings, which take precedence over evidence.
      resolver: Finds the files that cells name.

    Returns:
      The schema. Raises a `UserError` that lists flags if several schemas are plausible.
    """
    if config.targets and config.raters:
        raise UserError("data.targets and data.raters are both set; expected at most one.")
    missing_exempt = tuple(get_names(filter(has_code_as_value, table.columns)))
    table = table.restore_positive_codes(missing_exempt)
    assigner = _ColumnAssigner(table)
    for column in assigner.claim_columns(config.ignore):
        assigner.ignored[column.name] = "data.ignore"
    name_column = None  # In a long table, `data.targets` may list the values of one column.
    if not all(map(table.find_column, config.targets)):
        name_column = pivot.find_name_column(assigner.unassigned, config.targets)
    columns = assigner.claim_columns(() if name_column else config.targets or config.raters)
    _assign_configured_roles(assigner, config)
    _assign_inputs(assigner, config, resolver)
    _assign_metadata_roles(assigner, config)

    if config.targets:
        columns = _expand_json_columns(columns, is_explicit=True)
    target_format: TargetFormat = "measurements"
    if pivot_columns := _claim_pivot_columns(assigner, config, columns, name_column):
        target_names = config.targets if name_column else pivot.list_target_names(pivot_columns[0])
    elif name_column:
        raise UserError(
            f"{table.name} has no column '{config.targets[0]}', which is a value of"
            f" '{name_column.name}'. Expected the name of a column in data.targets."
        )
    else:
        target_names, target_format = _assign_targets(assigner, config, columns)
    features = _assign_features(assigner)
    if pivot_columns and assigner.has_files and "id" in assigner.column_by_role:
        assigner.ignored[assigner.column_by_role.pop("id").name] = "an id"
    schema = TableSchema(
        column_by_role={role: column.name for role, column in assigner.column_by_role.items()},
        targets=target_names,
        form=target_format,
        labels=config.labels,
        features=features,
        ignored=assigner.ignored,
        missing=config.missing,
        missing_exempt=missing_exempt,
        pivot_columns=tuple(get_names(pivot_columns)),
        encoding=table.encoding or config.encoding,
        layout_version=LAYOUT_VERSION,
        is_classification=config.task == "classification",
        extra_file_columns=tuple(get_names(assigner.extra_file_columns)),
    )
    if pivot_columns:
        return dataclasses.replace(schema, form=_infer_pivoted_format(table, schema, config))
    return schema

"""Path patterns with column names as placeholders, as in `data.image_pattern`."""

import re
from collections.abc import Iterable, Mapping, Sequence

_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")


def list_placeholders(pattern: str) -> list[str]:
    """Returns the column names in a path pattern such as `{dish_id}/rgb.png`."""
    return _PLACEHOLDER.findall(pattern)


def format_paths(pattern: str, cells_by_name: Mapping[str, Sequence[str]]) -> list[str]:
    """Returns each row's path, or a blank if one of the row's placeholder cells is blank."""
    literals = _PLACEHOLDER.split(pattern)[::2]
    rows = zip(*(cells_by_name[name] for name in list_placeholders(pattern)), strict=True)
    return [
        "".join(map(str.__add__, literals, [*cells, ""])) if all(cells) else "" for cells in rows
    ]


def _compile_pattern(pattern: str, wildcard: str) -> re.Pattern[str]:
    """Returns an expression for the end of a path, with `wildcard` for each placeholder."""
    literals = _PLACEHOLDER.split(pattern.replace("\\", "/"))[::2]
    expression = wildcard.join(map(re.escape, literals)).removeprefix(r"\./")
    return re.compile(rf"(?:^|/){expression}(?:\.\w+){{0,2}}$", re.I)


def matches_path_pattern(pattern: str, path: str) -> bool:
    """Returns whether `path` ends as `pattern` does. Without placeholders, every path matches."""
    return not list_placeholders(pattern) or bool(_compile_pattern(pattern, ".+").search(path))


def get_pattern_name(pattern: str) -> str:
    """Returns the literal words of a pattern, such as `rgb` for `{id}/rgb.png`; else `pattern`."""
    if not list_placeholders(pattern):
        return pattern
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"\.\w+", "", _PLACEHOLDER.sub(" ", pattern))))


def can_group_files(patterns: Sequence[str]) -> bool:
    """Returns whether all `patterns` have the same placeholders, as `group_files` needs."""
    placeholder_sets = {frozenset(list_placeholders(pattern)) for pattern in patterns}
    return len(placeholder_sets) == 1 and all(placeholder_sets)


def group_files(patterns: Sequence[str], files: Iterable[str]) -> list[list[str | None]]:
    """Groups the files that match `patterns` with equal cells and in the same base directory.

    Returns:
      For each sample, one file or None per pattern. A file belongs to the longest pattern that it
      matches, and is omitted if there is none.
    """
    order = sorted(range(len(patterns)), key=lambda index: -len(patterns[index]))
    expressions = {index: _compile_pattern(patterns[index], "([^/]+?)") for index in order}
    rows: dict[object, list[str | None]] = {}
    for file in files:
        for index, expression in expressions.items():
            if match := expression.search(file):
                cells = frozenset(
                    zip(list_placeholders(patterns[index]), match.groups(), strict=True)
                )
                row = rows.setdefault((file[: match.start()], cells), [None] * len(patterns))
                row[index] = row[index] or file
                break
    return list(rows.values())

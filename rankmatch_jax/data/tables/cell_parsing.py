"""Parses the text of a table's cells as numbers or JSON."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

MISSING_TOKENS = frozenset(
    {"", "na", "n/a", "n.a.", "#n/a", "nan", "null", "-", "--", "–", "—", "?", "."}
)
SPREADSHEET_ERROR = "is a spreadsheet error"
NUMBER_LIKE = re.compile(r"[+−-]?[.,]?\d[\d.,'’\s]*([eE][+-]?\d+)?\s*%?")
FLOAT_LITERAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_ERROR_CELL = re.compile(r"#(ERROR|DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC)!|#NAME\?")
_THOUSANDS = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ",."}
_DECIMAL = {mark: re.compile(rf"[+−-]?[\d.,'’\s]*\{mark}\d+([eE][+-]?\d+)?") for mark in ",."}
_ANSWER_KEYS = ("choices", "rating", "number", "label", "labels")


def parse_number(cell: str, decimal_mark: str | None = ".") -> float:
    """Parses a number that may have thousands separators or a percent sign.

    Args:
      cell: The text to parse.
      decimal_mark: The table's decimal mark, or None if it is unknown.

    Raises:
      ValueError: With a message that continues the phrase "a cell of 'x'".
    """
    text = cell.removesuffix("%").strip().replace("−", "-")
    text = re.sub(r"(?<=\d)[\s'’](?=\d{3}(\D|$))", "", text)
    for mark in ",.":
        integer_part = text.partition(decimal_mark or "_")[0]
        if mark != decimal_mark and _THOUSANDS[mark].fullmatch(integer_part):
            if decimal_mark is None:
                raise ValueError(
                    f"is ambiguous: '{mark}' may be a decimal mark or a thousands separator."
                    " Expected no thousands separator, and a decimal count other than three"
                )
            text = text.replace(mark, "")
    text = text.replace(",", ".")
    if not FLOAT_LITERAL.fullmatch(text):
        raise ValueError(SPREADSHEET_ERROR if _ERROR_CELL.match(cell) else "is not a number")
    return float(text) / (100 if cell.endswith("%") else 1)


def infer_decimal_mark(columns: Sequence[Sequence[str]], separator: str) -> str | None:
    """Returns a table's decimal mark, or None if all its evidence is ambiguous, as `1,234` is."""
    has_comma = False
    for mark in ",.":
        for cell in (cell.rstrip("% ") for cells in columns for cell in cells if mark in cell):
            if _DECIMAL[mark].fullmatch(cell):
                if not _THOUSANDS[mark].fullmatch(cell):
                    return mark
                has_comma |= mark == ","
    # Locales that separate fields by semicolons use the period as the thousands separator.
    return None if has_comma or separator == ";" else "."


def _parse_json(cell: str) -> Any:
    """Parses JSON, or the single-quoted form that pandas writes for lists and dicts."""
    return json.loads(cell if '"' in cell else cell.replace("'", '"'))


def _extract_answers(content: Any, is_answer: bool) -> Iterator[str]:
    if isinstance(content, dict):
        for key, value in content.items():
            yield from _extract_answers(value, key in _ANSWER_KEYS)
    elif isinstance(content, list):
        for value in content:
            yield from _extract_answers(value, is_answer)
    elif is_answer and content is not None:
        yield str(content)


def parse_json_answers(cell: str) -> list[str]:
    """Returns the answers in an annotation tool's JSON, or `[cell]` if it is not valid JSON."""
    try:
        return list(_extract_answers(_parse_json(cell), is_answer=True))
    except ValueError:
        return [cell]


def parse_json_objects(cells: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Returns the JSON object of each cell, or an empty dict unless all `cells` hold one."""
    if not all(cell.startswith("{") for cell in cells):
        return {}
    try:
        return {cell: _parse_json(cell) for cell in cells}
    except ValueError:
        return {}


def format_json_field(value: Any) -> str:
    """Returns a field's value as a cell. Checkboxes, `{"a": true}`, become a list of choices."""
    if isinstance(value, dict) and all(isinstance(item, bool) for item in value.values()):
        value = [choice for choice, is_checked in value.items() if is_checked]
    if value is None or value == []:
        return ""
    return value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

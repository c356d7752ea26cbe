"""`UserError`, and functions that format error messages."""

import collections
import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")

MAX_EXAMPLES = 3


class UserError(Exception):
    """An error in the user's files or settings. Commands print it without a traceback."""


class DataIssue(NamedTuple):
    """A problem with one row or file. Issues with the same `message` are summarized together."""

    message: str
    location: str = ""


def format_names(names: Iterable[str], max_count: int = 12) -> str:
    """Joins the first `max_count` names with commas, and counts the rest."""
    names = list(names)
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


def make_unknown_name_error(parameter: str, name: str, valid_names: Iterable[str]) -> UserError:
    """Builds the error for an invalid name.

    Args:
      parameter: What the name selects, such as "method".
      name: The invalid value.
      valid_names: The expected values; at least one.

    Returns:
      An error that suggests the closest valid name.
    """
    names = sorted(valid_names)
    nearest = difflib.get_close_matches(name, names, n=1, cutoff=0.0)[0]
    choices = f" Choose from: {', '.join(names)}." if len(names) <= 20 else ""
    return UserError(f"Unknown {parameter} '{name}'. Did you mean '{nearest}'?{choices}")


def look_up_option(parameter: str, name: str, options: Mapping[str, T]) -> T:
    """Looks up a user's choice.

    Args:
      parameter: What the name selects, for the error message.
      name: The user's value.
      options: The valid options, by name.

    Returns:
      `options[name]`.

    Raises:
      UserError: If `name` is not in `options`.
    """
    if name not in options:
        raise make_unknown_name_error(parameter, name, options)
    return options[name]


def summarize_issues(issues: Iterable[DataIssue]) -> list[str]:
    """Returns one line for each distinct message, with its count and a few locations."""
    locations_by_message = collections.defaultdict[str, list[str]](list)
    for message, location in issues:
        locations_by_message[message] += [location] if location else []
    return [
        f"{message} ({len(locations):,}): {format_names(locations, MAX_EXAMPLES)}"
        if locations
        else message
        for message, locations in locations_by_message.items()
    ]


def raise_issues(issues: Sequence[DataIssue]) -> None:
    """Raises one `UserError` that summarizes `issues`, if there are any."""
    if issues:
        raise UserError("\n  ".join(["The data has problems:", *summarize_issues(issues)]))

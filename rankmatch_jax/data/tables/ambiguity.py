"""The error for an ambiguous table, which lists the flags that select each interpretation."""

import shlex
from collections.abc import Mapping, Sequence

from rankmatch_jax.utils.errors import UserError

# A description, and the `data.*` settings that select it.
Interpretation = tuple[str, Mapping[str, str | Sequence[str]]]

MAX_INTERPRETATIONS = 12


def format_flag(key: str, value: str | Sequence[str]) -> str:
    """Returns `--config.data.KEY=VALUE`, quoted for a shell."""
    if not isinstance(value, str):
        needs_literal = any("," in name or name[:1] in "([" for name in value)
        value = repr(list(value)) if needs_literal else ",".join(value)
    return f"--config.data.{key}={shlex.quote(value)}"


def make_ambiguity_error(reason: str, interpretations: Sequence[Interpretation]) -> UserError:
    """Returns an error that states `reason`, followed by one line per distinct interpretation."""
    lines = dict.fromkeys(
        f"  {description}:  {' '.join(format_flag(*setting) for setting in settings.items())}"
        for description, settings in interpretations
    )
    return UserError("\n".join([f"{reason} Add the flags of the intended interpretation:", *lines]))

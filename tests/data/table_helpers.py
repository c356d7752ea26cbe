"""Reads tables with settings in their command-line form, and applies the flags of an error."""

import shlex

import pytest

from rankmatch_jax import UserError, get_config
from rankmatch_jax.data.config import DataConfig
from rankmatch_jax.utils import cli


def make_data_config(**settings):
    config = get_config("custom", {f"data.{key}": value for key, value in settings.items()})
    return DataConfig(**{key: config.data[key] for key in settings})


def follow_hint(read_table, content, hint_index=0, **settings):
    """Returns the data set under the flags that the ambiguity error offers at `hint_index`."""
    with pytest.raises(UserError, match="Add the flags") as error:
        read_table(content, **settings)
    line = str(error.value).splitlines()[1 + hint_index]
    overrides = cli.parse_overrides(shlex.split(line.partition(":  ")[2]))
    settings |= {key.removeprefix("data."): value for key, value in overrides.items()}
    return read_table(content, **settings)

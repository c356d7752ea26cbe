"""Checks the table of keys in `docs/configs.md` against the schema.

`python -m tests.config.test_documented_keys` rewrites that table.
"""

import re
import typing

from rankmatch_jax.config import schema
from rankmatch_jax.config.descriptions import KEY_DESCRIPTIONS
from tests.helpers import ROOT

PAGE_PATH = ROOT / "docs/configs.md"
TABLE_HEADER = "| Key | Default | Meaning |\n|---|---|---|\n"


def format_key_table():
    lines = []
    for key, spec in schema.KEYS.items():
        default = spec.default
        text = ",".join(map(str, default)) if isinstance(default, tuple) else str(default)
        meaning = KEY_DESCRIPTIONS[key]
        if typing.get_origin(spec.value_type) is typing.Literal:
            meaning += ": " + ", ".join(f"`{x}`" for x in typing.get_args(spec.value_type))
        lines.append(f"| `{key}` | {'' if default in (None, ()) else f'`{text}`'} | {meaning} |\n")
    return "".join(lines)


def test_key_table_equals_schema():
    assert PAGE_PATH.read_text().partition(TABLE_HEADER)[2] == format_key_table()


def test_manual_names_only_existing_keys():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    text = "".join(page.read_text() for page in pages)
    pattern = r"(?:`|--config\.)((?:data|model|probe|train|augment)\.[a-z_0-9]+)"
    file_names = {"model.json", "model.onnx", "model.safetensors"}
    assert set(re.findall(pattern, text)) - file_names - schema.KEYS.keys() == set()


if __name__ == "__main__":
    introduction = PAGE_PATH.read_text().partition(TABLE_HEADER)[0]
    PAGE_PATH.write_text(introduction + TABLE_HEADER + format_key_table())

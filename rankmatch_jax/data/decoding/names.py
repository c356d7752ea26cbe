"""The canonical form of column names and categories, which an export also needs."""

import unicodedata


def normalize_name(name: str) -> str:
    """Normalizes letter case, whitespace and Unicode form."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())

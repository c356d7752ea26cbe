"""Reads a pretrained model's files from a local directory or a pinned Hugging Face revision."""

import json
import os
import re
from pathlib import Path
from typing import Any

from rankmatch_jax.utils.errors import UserError

REVISIONS = {
    "timm/resnet18.tv_in1k": "bbd144b3e5565108aad885f145491d11bc6ce807",
    "timm/resnet50.tv_in1k": "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "microsoft/resnet-50": "34c2154c194f829b11125337b98c8f5f9965ff19",
    "google/vit-base-patch16-224": "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "facebook/dinov2-with-registers-small": "0d9846e56b43a21fa46d7f3f5070f0506a5795a9",
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "google/siglip2-base-patch16-224": "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    "google/siglip2-large-patch16-256": "787800c8990e6f058423089178e718139608408c",
}
_PICKLE_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt", ".pkl")


class MissingFileError(UserError):
    """The model does not contain the requested file."""


def _convert_download_error(error: Exception, model_id: str, file: str) -> UserError:
    from huggingface_hub import errors

    authenticate = "run `hf auth login` or set HF_TOKEN to a token with read access"
    hint = "Check the model id."
    if isinstance(error, errors.GatedRepoError):
        hint = f"The model is gated: accept its terms on its page, then {authenticate}."
    elif isinstance(error, errors.RepositoryNotFoundError):
        hint = f"Check the model id. For a private model, {authenticate}."
    is_missing = isinstance(error, errors.EntryNotFoundError) and not isinstance(
        error, errors.LocalEntryNotFoundError
    )
    reason = " ".join(str(error).split())
    return (MissingFileError if is_missing else UserError)(
        f"Could not download {file} of '{model_id}' from Hugging Face: {reason}\n"
        f"{hint} To work offline, pass a local model directory or .safetensors file."
    )


def _download_file(model_id: str, revision: str, file: str) -> Path:
    import huggingface_hub

    try:
        cached = huggingface_hub.try_to_load_from_cache(model_id, file, revision=revision)
        if cached is None:
            cached = huggingface_hub.hf_hub_download(model_id, file, revision=revision)
    except Exception as error:  # The client also raises HTTP library errors and `OSError`.
        raise _convert_download_error(error, model_id, file) from error
    if not isinstance(cached, str):  # The cache records that this revision has no such file.
        raise MissingFileError(f"The model '{model_id}' on Hugging Face has no {file}.")
    return Path(cached)


def resolve_revision(source: str) -> str:
    """Pins `source`: returns an absolute local path or a Hugging Face `id@commit`."""
    path = Path(source).expanduser()
    if source.endswith(_PICKLE_SUFFIXES):
        raise UserError(f"{source} is a pickle, which can execute code. Expected .safetensors.")
    if (path / "checkpoints").is_dir():
        raise UserError(f"{source} is a run directory. To load its weights, set model.init.")
    if path.exists():
        return os.path.abspath(path)
    if source.endswith(".safetensors") or not re.fullmatch(r"\w[\w.-]*/[\w.-]+(@.+)?", source):
        raise UserError(f"{source} does not exist. Expected a file, directory or Hugging Face id.")
    model_id, _, revision = source.partition("@")
    revision = revision or REVISIONS.get(model_id, "main")
    if not re.fullmatch("[0-9a-f]{40}", revision):
        revision = _download_file(model_id, revision, "config.json").parent.name
    return f"{model_id}@{revision}"


def fetch_file(source: str, file: str) -> Path:
    """Returns the local path of `file` in a pinned model, downloading it if necessary."""
    if not os.path.isabs(source):
        model_id, _, revision = source.partition("@")
        return _download_file(model_id, revision, file)
    path = Path(source, file)
    if not path.is_file():
        raise MissingFileError(f"The model directory {source} has no {file}.")
    return path


def has_file(source: str, file: str) -> bool:
    """Returns whether a pinned model has `file`. A failed download raises `UserError`."""
    try:
        fetch_file(source, file)
    except MissingFileError:
        return False
    return True


def read_config(source: str, file: str = "config.json") -> dict[str, Any]:
    """Parses a JSON file of a pinned model."""
    try:
        return json.loads(fetch_file(source, file).read_bytes())
    except ValueError as error:
        raise UserError(f"{file} of {source} is not valid JSON: {error}.") from error


def list_weight_files(source: str) -> list[Path]:
    """Returns the paths of a pinned model's safetensors file or shards."""
    if os.path.isfile(source):
        return [Path(source)]
    try:
        return [fetch_file(source, "model.safetensors")]
    except UserError as error:
        try:
            shards = read_config(source, "model.safetensors.index.json")["weight_map"].values()
        except UserError:
            raise error from None
        return [fetch_file(source, os.path.basename(shard)) for shard in sorted(set(shards))]


def get_weights_version(source: str) -> str:
    """Returns a cache key that changes whenever the weights of a pinned model change."""
    if not os.path.isabs(source):
        return source
    paths = list_weight_files(source)
    return " ".join(f"{path} {path.stat().st_size} {path.stat().st_mtime_ns}" for path in paths)

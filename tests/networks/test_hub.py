"""Missing, gated and nested files of pretrained models."""

import json
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
from huggingface_hub import errors

from rankmatch_jax import UserError
from rankmatch_jax.networks import text
from rankmatch_jax.networks.pretrained import architectures, hub
from tests.helpers import unpack_tiny_model

SOURCE = "owner/model@" + 40 * "a"


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """Mocks the hub, and returns its JSON content or exception by file name."""
    contents = {}

    def download(name, file, revision):
        content = contents.get(file, errors.EntryNotFoundError("404"))
        if isinstance(content, Exception):
            raise content
        (tmp_path / file).write_text(json.dumps(content))
        return str(tmp_path / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return contents


def test_fetch_gated_model_names_reason_and_token(repository):
    message = "401 Client Error.\n\nCannot access gated repo."
    repository["config.json"] = errors.GatedRepoError(message, response=mock.MagicMock())
    with pytest.raises(UserError, match=r"(?s)Cannot access gated repo.*HF_TOKEN"):
        hub.fetch_file(SOURCE, "config.json")


def test_has_text_tower_without_sentencepiece_file_is_false(repository):
    repository["config.json"] = {"text_config": {}}
    repository["tokenizer_config.json"] = {"tokenizer_class": "GemmaTokenizer"}
    assert not text.has_text_tower(SOURCE)
    repository["tokenizer.model"] = "vocabulary"
    assert text.has_text_tower(SOURCE)
    repository["tokenizer.model"] = errors.LocalEntryNotFoundError("connection failed")
    with pytest.raises(UserError, match="connection failed"):
        text.has_text_tower(SOURCE)


@pytest.mark.parametrize("has_flat_file", [False, True])
def test_build_network_nested_processor_sets_normalization(tmp_path, has_flat_file):
    source = unpack_tiny_model(tmp_path)
    if not has_flat_file:
        Path(source, "preprocessor_config.json").unlink()
    processor = {"image_mean": [0.1, 0.2, 0.3], "image_std": 0.25, "size": {"height": 24}}
    Path(source, "processor_config.json").write_text(json.dumps({"image_processor": processor}))
    network, size = architectures.build_pretrained_network(source)
    assert (network.mean, network.std, size) == ((0.1, 0.2, 0.3), (0.25, 0.25, 0.25), 24)

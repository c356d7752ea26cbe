"""Builds the probe of `audit`, `suggest` and `report` on a run's stored copy of its encoders."""

import dataclasses
import os
from collections.abc import Sequence

from rankmatch_jax.config import builders, schema
from rankmatch_jax.config.components import DatasetInfo
from rankmatch_jax.learners.frozen_backbone import FrozenBackbone
from rankmatch_jax.learners.probe import GaussianProcessProbe, zero_shot
from rankmatch_jax.models.encoder import Encoder, find_encoder
from rankmatch_jax.networks import text
from rankmatch_jax.networks.pretrained import hub
from rankmatch_jax.networks.registry import BACKBONES, Backbone
from rankmatch_jax.networks.vit import ViT
from rankmatch_jax.storage.run_directory import RunDirectory
from rankmatch_jax.utils.errors import UserError

NO_TEXT_PRIOR = (
    "The encoder's text tower is not on this machine, and the run holds only its image weights, so"
    " the probe was fitted without the text prior."
)


def _load_encoders(run: RunDirectory) -> list[Encoder]:
    try:
        model = run.load_model()
    except UserError:  # No checkpoint yet, or a backbone that was passed as an object.
        return []
    featurizers = model.get_submodels().get("teacher", model).featurizers
    encoders = filter(None, map(find_encoder, featurizers))
    return list({encoder.weights.name: encoder for encoder in encoders}.values())


def _list_model_sources(run: RunDirectory) -> list[str]:
    """Returns the Hugging Face name or local path of each encoder, without a network request."""
    config = run.config
    if config.get("model.teacher", "none") == "none":
        return [str(config.get("model.weights"))]
    names = [name.strip() for name in config["model.teacher"].split(",")[1:]]
    return [
        str(config.get("model.teacher_weights")),
        *(
            hub.resolve_revision(str(BACKBONES[name].weights)) if name in BACKBONES else name
            for name in names
        ),
    ]


def _is_downloaded(source: str) -> bool:
    import huggingface_hub

    if os.path.isabs(source) or "@" not in source:
        return os.path.isabs(source) and os.path.exists(source)
    name, _, revision = source.partition("@")
    return any(
        isinstance(huggingface_hub.try_to_load_from_cache(name, file, revision=revision), str)
        for file in ("model.safetensors", "model.safetensors.index.json")
    )


def _can_embed_labels(source: str, encoder: Encoder, prompts: Sequence[str]) -> bool:
    if not _is_downloaded(source):
        return False
    try:
        if text.has_text_tower(source):
            text.embed_labels(source, prompts, encoder.feature_slices[0].columns.stop)
    except UserError:
        return False
    return True


def build_stored_probe(
    run: RunDirectory, dataset_info: DatasetInfo
) -> tuple[GaussianProcessProbe, list[str]]:
    """Builds an unfitted probe with the run's settings. It downloads nothing if the run has one.

    Args:
      run: The stored run. If it holds no frozen encoder, the default encoder is used.
      dataset_info: The task and modality of its data.

    Returns:
      The probe, and messages that say how it differs from the run's.
    """
    encoders = [] if dataset_info.is_vector else _load_encoders(run)
    if not encoders:
        return builders.build_diagnostic_probe(run.settings, dataset_info), []
    sources = _list_model_sources(run)
    if len(sources) != len(encoders):  # A plugin learner chose its own encoders.
        sources = [encoder.weights.name for encoder in encoders]
    frozen_backbones = tuple(
        FrozenBackbone(
            backbone=Backbone(name=source, module=encoder.network, weights=source),
            image_size=encoder.decode_size,
            weights=encoder.weights,
        )
        for source, encoder in zip(sources, encoders, strict=True)
    )
    # Active learning needs unlabeled samples, even if the run used none.
    pool_size = run.config.get("data.pool_size") or schema.KEYS["data.pool_size"].default
    probe = builders.build_probe(run.config, frozen_backbones, pool_size)
    prompts = zero_shot.make_class_prompts(run.manifest.target_names)
    # Of the supported architectures only SigLIP, which has no class token, has a text tower.
    has_siglip = any(isinstance(e.network, ViT) and not e.network.class_token for e in encoders)
    uses_text = bool(
        probe.use_text_prior and dataset_info.task.is_distribution and prompts and has_siglip
    )
    is_available = uses_text and all(
        _can_embed_labels(source, encoder, prompts)
        for source, encoder in zip(sources, encoders, strict=True)
    )
    messages = [NO_TEXT_PRIOR] if uses_text and not is_available else []
    return dataclasses.replace(probe, use_text_prior=is_available), messages

import itertools
import json
import random
import subprocess
import sys

import pytest

from rankmatch_jax import UserError, get_config
from rankmatch_jax.config import loading, recipes, schema
from rankmatch_jax.config.components import DatasetInfo
from rankmatch_jax.config.descriptions import KEY_DESCRIPTIONS
from rankmatch_jax.config.resolve import resolve_config, resolve_settings
from rankmatch_jax.config.sweeps import expand_sweep
from rankmatch_jax.data.readers import READERS
from rankmatch_jax.learners.distillation import DistillationLearner
from rankmatch_jax.learners.network import NetworkLearner
from rankmatch_jax.learners.probe import GaussianProcessProbe
from rankmatch_jax.tasks import DISTRIBUTION, TASKS
from rankmatch_jax.utils import cli
from tests.helpers import ROOT, build_learner

MODALITIES = ("image", "vector", "volume")
RECIPES = ("quick", "default", "compact", "large", "paper")
TABLES = {name: table for name, table in vars(recipes).items() if name.endswith("_DEFAULTS")}
IMAGE_DATASET = DatasetInfo(
    task=DISTRIBUTION, modality="image", labeled_count=400, unlabeled_count=3500
)


def list_unused_keys(config, task):
    resolved = build_learner(config, task)[1]
    return [key for key in loading.list_user_keys(config) if key not in resolved]


def test_shipped_configs_cover_every_reader():
    paths = loading.CONFIG_DIRECTORY.glob("*.py")
    assert {get_config(path).data.name for path in paths} == READERS.keys()


def test_schema_has_one_description_for_each_key():
    assert KEY_DESCRIPTIONS.keys() == schema.KEYS.keys()
    assert all(spec.description for spec in schema.KEYS.values())


def test_descriptions_import_does_not_load_jax():
    code = "import sys, rankmatch_jax.config.descriptions; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_paper_recipe_has_published_hyperparameters():
    network, _ = build_learner(get_config("configs/raf.py:recipe=paper"))
    train = network.train_config
    assert network.backbone.weights.startswith("timm/resnet50.tv_in1k@")
    assert network.resizer.size == 224
    assert (train.learning_rate, train.batch_size, train.ema) == (1e-4, 32, 0.98)


@pytest.mark.parametrize("name", TABLES)
def test_recipe_table_has_only_valid_patterns_keys_and_values(name):
    for patterns, settings in TABLES[name].items():
        for pattern, options in zip(
            patterns, (RECIPES, TASKS, [*MODALITIES, "slices"]), strict=True
        ):
            assert pattern == "*" or set(pattern.split("|")) <= set(options)
        assert {key: schema.parse_value(key, value) for key, value in settings.items()} == settings


def test_resolve_config_with_misspelled_recipe_key_raises(monkeypatch):
    monkeypatch.setitem(recipes.NETWORK_DEFAULTS, ("*", "*", "*"), {"train.learning_rat": 1.0})
    with pytest.raises(UserError, match=r"Did you mean 'train\.learning_rate'"):
        resolve_config({}, IMAGE_DATASET)


def test_define_with_misspelled_recipe_name_raises():
    with pytest.raises(UserError, match="Did you mean 'paper'"):
        loading.define("", {}, papre={"train.steps": 5})


@pytest.mark.parametrize("recipe", RECIPES[1:])
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("modality", MODALITIES)
def test_network_defaults_reach_resolved_config(recipe, task, modality):
    names = (
        recipe,
        task if task == "regression" else "distribution",
        "slices" if modality == "volume" and recipe != "paper" else modality,
    )
    expected = recipes.look_up_defaults(recipes.NETWORK_DEFAULTS, *names)
    if recipe == "large" and modality != "vector":
        expected |= recipes.look_up_defaults(recipes.PRETRAINED_TRANSFORMER_DEFAULTS, *names)
        expected |= recipes.look_up_defaults(recipes.LORA_DEFAULTS, *names)
    config = build_learner(get_config("custom", recipe=recipe), task, modality)[1]
    for key, value in expected.items():
        section = key.partition(".")[0]
        if section in schema.LEARNERS and task in schema.LEARNERS[section].tasks:
            settings = {"recipe": recipe, "method": section}
            assert build_learner(settings, task, modality)[1][key] == value
        elif key in config:
            assert config[key] == value
        else:  # It belongs to another task's method, or needs a teacher or a regression task.
            assert section in schema.LEARNERS or key in (
                "train.distillation",
                "data.compress_targets",
            )


def test_resolve_settings_for_random_settings_is_pure_and_restores_learner():
    rng = random.Random(0)
    options = {
        "method": "supervised",
        "model.teacher": "none",
        "model.image_size": 64,
        "data.pool_size": 100,
        "data.compress_targets": False,
        "train.epochs": 3.0,
        "train.batch_size": 8,
        "train.checkpoint_every": 5,
        "augment.flip": True,
    }
    for recipe, task, modality in itertools.product(RECIPES, TASKS, ("image", "vector")):
        items = [("recipe", recipe), *rng.sample(sorted(options.items()), 4)]
        settings, info = dict(items), IMAGE_DATASET._replace(task=TASKS[task], modality=modality)
        config = resolve_settings(settings, info)
        assert settings == dict(items)
        assert config == resolve_settings(dict(reversed(items)), info)
        stored = json.loads(json.dumps(dict(config)))
        learners = [build_learner(source, task, modality)[0] for source in (settings, stored)]
        assert repr(learners[0]) == repr(learners[1])


def test_resolve_config_returns_immutable_complete_config():
    config = resolve_config(get_config("custom"), IMAGE_DATASET)
    assert (config.method, config.train.learning_rate) == ("rankmatch", 2e-3)
    with pytest.raises(AttributeError):
        config.train.steps = 1
    with pytest.raises(TypeError):
        resolve_settings({}, IMAGE_DATASET)["seed"] = 2
    assert repr(build_learner(config)[0]) == repr(build_learner({})[0])


def test_stored_config_after_recipe_change_keeps_stored_values(monkeypatch):
    learner, stored = build_learner(get_config("custom"))
    changed = {"train.learning_rate": 0.5, "train.max_steps": 300, "model.image_size": 32}
    monkeypatch.setitem(recipes.NETWORK_DEFAULTS, ("*", "*", "*"), changed)
    assert build_learner(get_config("custom"))[1]["train.learning_rate"] == 0.5
    assert repr(build_learner(stored)[0]) == repr(learner)


def test_paper_recipe_without_mixup_uses_strong_labeled_views():
    configs = [get_config("raf:recipe=paper", method=name) for name in ("gct", "mixmatch")]
    strengths = [build_learner(config)[0].augment_config.labeled for config in configs]
    assert strengths == ["strong", "weak"]


@pytest.mark.parametrize(("settings", "expected"), [({}, 100_000), ({"train.epochs": 2}, 160)])
def test_steps_with_user_epochs_override_recipe(settings, expected):
    config = get_config("pde:recipe=paper", settings)
    assert build_learner(config, "regression", "vector", 200, 800)[0].train_config.steps == expected


@pytest.mark.parametrize(
    ("settings", "expected"), [({}, 780), ({"train.steps": "7"}, 7), ({"train.epochs": 2}, 80)]
)
def test_steps_with_user_settings_override_config_file(settings, expected):
    config = get_config("ixi:recipe=paper", settings)
    assert build_learner(config, "regression", "volume", 80, 320)[0].train_config.steps == expected


@pytest.mark.parametrize(
    ("variant", "modality", "expected_class", "expected_backbone"),
    [
        ("", "image", DistillationLearner, "resnet18"),
        ("", "vector", DistillationLearner, "mlp"),
        ("", "volume", DistillationLearner, "resnet18"),
        ("recipe=quick", "volume", GaussianProcessProbe, "siglip2_base"),
        ("model.weights=none", "volume", NetworkLearner, "resnet18"),
        ("recipe=large", "image", DistillationLearner, "siglip2_base"),
        ("recipe=paper", "image", NetworkLearner, "resnet50"),
        ("recipe=quick", "image", GaussianProcessProbe, "siglip2_base"),
        ("model.backbone=resnet18", "image", NetworkLearner, "resnet18"),
        ("model.weights=none", "image", NetworkLearner, "resnet18"),
        ("model.teacher=none", "vector", NetworkLearner, "mlp"),
        (
            "model.cached=1,model.backbone=dinov2_small",
            "image",
            GaussianProcessProbe,
            "dinov2_small",
        ),
    ],
)
def test_build_learner_for_each_variant_selects_class_and_backbone(
    variant, modality, expected_class, expected_backbone
):
    learner, config = build_learner(get_config(f"custom:{variant}"), modality=modality)
    assert (type(learner), config["model.backbone"]) == (expected_class, expected_backbone)
    assert repr(build_learner(config, modality=modality)[0]) == repr(learner)


@pytest.mark.parametrize(
    ("variant", "expected"),
    [("model.teacher=none", True), ("model.backbone=resnet18", False), ("recipe=paper", False)],
)
def test_build_learner_on_volumes_reads_slices_only_with_2d_weights(variant, expected):
    learner, config = build_learner(get_config(f"ixi:{variant}"), "regression", "volume")
    assert (learner.slice_volumes, config["model.weights"] != "none") == (expected, expected)


def test_build_learner_with_rectangular_size_gives_teacher_that_shape():
    learner, config = build_learner(get_config("raf:model.image_size=48,192"))
    assert (
        learner.teacher.encoders[0].image_size == learner.student.resizer.decode_size == (112, 448)
    )
    assert repr(build_learner(json.loads(json.dumps(config)))[0]) == repr(learner)


def test_learning_rate_with_pretrained_transformer_is_lower():
    vit, resnet = (
        build_learner(get_config(f"raf:model.backbone={name}"))[0]
        for name in ("dinov2_small", "resnet18")
    )
    assert vit.train_config.learning_rate < resnet.train_config.learning_rate / 20


def test_resolved_config_omits_unused_keys():
    unused = {
        "model.teacher_weights": "a/b",
        "model.hidden": "3",
        "clss.contrast_weight": 2,
        "augment.noise": 1,
    }
    config = get_config("demo", unused | {"train.ema": 0.5}, method="fixmatch")
    assert list_unused_keys(config, "distribution") == sorted(unused)


def test_ridge_on_images_uses_cached_key():
    assert list_unused_keys(get_config("custom:method=ridge,model.cached=true"), "regression") == []


def test_get_config_with_variant_and_flags_parses_values():
    settings = cli.parse_overrides(
        ["--config.train.steps=1e3", "--config.seed", "4", "--config.data.development"]
    )
    config = get_config("custom:data.targets=a,b c,method=knn", settings)
    assert (config.data.targets, config.method) == (("a", "b c"), "knn")
    assert (config.train.steps, config.seed, config.data.development) == (1000, 4, True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.step": 5}, "Did you mean 'train.steps'"),
        ({"num_labeled": 5}, "Did you mean 'data.num_labeled'"),
        ({"method": "fixmach"}, "Did you mean 'fixmatch'"),
        ({"recipe": "Paper"}, "Did you mean 'paper'"),
        ({"method": "clss"}, "does not support data.task=distribution"),
        ({"train.steps": "many"}, "must be of type int"),
        ({"model.image_size": "8,8,8"}, "HEIGHT,WIDTH"),
        ({"model.backbone": "dinov2_small", "model.image_size": "28,30"}, "multiple of 14"),
        ({"train.steps": 0}, "at least 1"),
        ({"train.learning_rate": "nan"}, "must be of type float"),
        ({"data.labeled_fraction": 10}, "between 0 and 1"),
        ({"model.frozen_layers": 9}, "exceeds the 5 layers"),
        ({"model.backbone": "mlp"}, "does not read images"),
        ({"model.backbone": "dinov2_small", "model.image_size": 100}, "multiple of 14"),
        ({"model.backbone": "cnn", "method": "knn"}, "need pretrained weights"),
        ({"method": "nowhere:Method"}, "Could not load"),
        ({"method": "json:JSONDecoder"}, "neither a method"),
    ],
)
def test_build_learner_with_invalid_setting_raises(settings, message):
    with pytest.raises(UserError, match=message):
        build_learner(get_config("raf", settings))


@pytest.mark.parametrize(
    "path", sorted(loading.CONFIG_DIRECTORY.glob("sweeps/*.py")), ids=lambda path: path.stem
)
def test_shipped_sweep_has_only_valid_configs(path):
    runs = expand_sweep(str(path), {"seed": "1"})
    assert runs
    for config in runs.values():
        name = config.data.name
        task = "regression" if name in ("pde", "ixi", "agedb", "utkface") else "distribution"
        task = config.data.task or task
        modality = {"pde": "vector", "features": "vector", "ixi": "volume"}.get(name, "image")
        default_method = "probe" if config.recipe == "quick" else TASKS[task].default_method
        expected_method = config.method or default_method
        assert build_learner(config, task, modality)[1]["method"] == expected_method


def test_expand_sweep_with_more_seeds_keeps_run_names():
    runs, extended_runs = (expand_sweep("demo", {"seed": seeds}) for seeds in ("1", "1,5"))
    assert len(extended_runs) == 2 * len(runs) and runs.keys() < extended_runs.keys()


def test_teacher_on_vectors_compresses_targets_unless_disabled():
    learner, stored_config = build_learner(get_config("custom"), "regression", "vector")
    assert learner.teacher.compress_targets
    stored_config["data.compress_targets"] = False
    assert not build_learner(stored_config, "regression", "vector")[0].teacher.compress_targets

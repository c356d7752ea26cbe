import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from rankmatch_jax import get_config, train
from rankmatch_jax.models.encoder import Encoder
from rankmatch_jax.utils import cache, files
from tests.helpers import save_image, unpack_tiny_model, write_photo_table


@pytest.fixture(autouse=True)
def _use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RANKMATCH_CACHE", str(tmp_path / "cache"))


def make_cached_array(keys, computed, fail_at=None):
    def compute(rows):
        for row in rows:
            if keys[row] == fail_at:
                raise KeyboardInterrupt
            computed.append(keys[row])
            yield np.full(2000, ord(keys[row]))

    return cache.CachedArray(cache.DiskCache("test"), keys, (2000,), np.int32, compute)


def test_cached_array_after_interruption_computes_only_missing_or_corrupt_rows():
    computed = []
    with pytest.raises(KeyboardInterrupt):
        make_cached_array("abcd", computed, fail_at="c")
    rows = make_cached_array("dcba", computed)
    assert computed == list("abdc")
    file = Path(cache.DiskCache("test").get_path("b"))
    for corrupt_content in (file.read_bytes()[:100], b"x" + file.read_bytes()[1:], b""):
        file.write_bytes(corrupt_content)
        assert rows[np.array([[2, 0]])][..., 0].tolist() == [[ord("b"), ord("d")]]
    assert computed == list("abdcbbb")


def test_evict_lru_entries_over_limit_deletes_oldest_entries(monkeypatch):
    computed, disk_cache = [], cache.DiskCache("test")
    make_cached_array("abcd", computed)
    for age, key in enumerate("abcd"):
        os.utime(disk_cache.get_path(key), (age, age))
    make_cached_array("a", computed)
    (cache.get_cache_directory() / "unrelated").write_bytes(bytes(10**5))
    monkeypatch.setenv("RANKMATCH_CACHE_GB", str(2 * 8192 / 2**30))
    cache.evict_lru_entries()
    assert [disk_cache.touch(key) for key in "abcd"] == [True, False, False, True]
    assert (cache.get_cache_directory() / "unrelated").exists()


def test_train_on_extended_table_encodes_only_new_images(tmp_path, monkeypatch):
    counts, encode = [], Encoder.__call__
    monkeypatch.setattr(
        Encoder, "__call__", lambda self, x: counts.append(len(x)) or encode(self, x)
    )
    keys = {"model.backbone": unpack_tiny_model(tmp_path), "recipe": "quick"}
    train(
        get_config("custom", keys | {"data.file": write_photo_table(tmp_path / "old")}),
        tmp_path / "first",
    )
    assert sum(counts) == 40

    table = Path(shutil.copytree(tmp_path / "old", tmp_path / "new")) / "votes.csv"
    header, *rows = table.read_text().splitlines()
    table.write_text("\n".join([header, "photos/more.png,1,2,7", *rows[::-1]]))
    save_image(tmp_path / "new/photos/more.png", 98)
    save_image(tmp_path / "new/photos/2.png", 99)
    train(get_config("custom", keys | {"data.file": table}), tmp_path / "second")
    assert sum(counts) == 42


def test_cached_array_after_cache_deletion_is_recomputed_once():
    computed = []
    rows = make_cached_array("ab", computed)
    shutil.rmtree(cache.get_cache_directory())
    for _ in range(2):
        assert rows[np.arange(2)][:, 0].tolist() == [ord("a"), ord("b")]
    assert computed == list("abab") and Path(cache.DiskCache("test").get_path("a")).exists()


def test_cached_array_on_full_disk_is_computed_once_within_memory_limit(monkeypatch, caplog):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", raise_disk_full)
    monkeypatch.setattr(cache, "MAX_MEMORY_BYTES", 2 * 8000)
    computed = []
    for _ in range(2):
        assert make_cached_array("ab", computed)[np.arange(2)][:, 0].tolist() == [
            ord("a"),
            ord("b"),
        ]
    assert computed == list("ab") and caplog.text.count("No space left") == 1
    assert make_cached_array("cab", computed)[np.array([1])][0, 0] == ord("a") and computed == list(
        "abca"
    )
    cache.evict_lru_entries()
    assert not [path for path in cache.get_cache_directory().glob("entries/**/*") if path.is_file()]


def test_train_with_unwritable_cache_gives_same_metrics(tmp_path, monkeypatch):
    settings = {
        "model.backbone": unpack_tiny_model(tmp_path),
        "data.file": write_photo_table(tmp_path, 10),
    }
    config = get_config("custom", settings, recipe="quick")
    expected = train(config, tmp_path / "first")["test"]
    files.write_text(tmp_path / "file", "")
    monkeypatch.setenv("RANKMATCH_CACHE", str(tmp_path / "file/cache"))
    assert train(config, tmp_path / "second")["test"] == pytest.approx(expected)
    assert list((tmp_path / "second").glob("encoder-*.safetensors"))

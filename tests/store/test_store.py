"""The store's files: versions, corruption, untrusted content, checkpoints and artifacts."""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import joblib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oofkit import OofkitError
from oofkit.evaluation import Score
from oofkit.hashing import digest_file
from oofkit.paths import WorkspacePaths
from oofkit.store import (
    CorruptRecordError,
    PredictionRecord,
    Predictions,
    PredictionStore,
    RecordKind,
    track_file_reads,
    validate_record_name,
)


def make_store():
    root = Path(tempfile.mkdtemp(dir=".")).resolve()
    return PredictionStore(WorkspacePaths(root), {"rows": "r"})


def make_predictions(seed=0, row_count=20):
    values = np.random.default_rng(seed).random((row_count, 2))
    return Predictions(values, values[:5], np.ones(row_count, bool))


def save_record(store, name="a", version=0, row_count=20):
    record = PredictionRecord(
        name=name,
        key=f"k{version}",
        kind=RecordKind.MODEL,
        cv_score=Score("auc", True, 0.5, 1, [], []),
        context=store.context,
    )
    return store.save(record, make_predictions(version, row_count))


def get_array_path(store, record):
    return store.paths.predictions_directory / record.name / record.key / "arrays.joblib"


def register_file(store, path):
    with track_file_reads() as input_files:
        path.read_text()
    store.add_input_files("a", "k0", input_files)


OPERATIONS = st.tuples(st.sampled_from("ab"), st.integers(0, 3), st.booleans())


@given(st.lists(OPERATIONS, min_size=1, max_size=8), st.integers(0, 10**6))
def test_store_random_corruption_serves_latest_arrays_or_nothing(operations, offset):
    store = make_store()
    latest_versions = {}
    for name, version, is_corrupted in operations:
        record = save_record(store, name, version)
        latest_versions[name] = version
        if is_corrupted:
            content = bytearray(get_array_path(store, record).read_bytes())
            content[offset % len(content)] ^= 1
            get_array_path(store, record).write_bytes(content)
            with pytest.raises(CorruptRecordError):
                store.load(record)
            del latest_versions[name]
    assert store.get_current_records().keys() == latest_versions.keys()
    for name, version in latest_versions.items():
        assert (store.load(store.get_record(name)).oof == make_predictions(version).oof).all()


@pytest.mark.parametrize("is_verified", [False, True])
@pytest.mark.parametrize("row_count", [20, 60_000])
def test_load_either_precision_equals_joblib(row_count, is_verified):
    store = make_store()
    record = save_record(store, row_count=row_count)
    predictions = store.load(record, is_verified=is_verified)
    for name, expected in joblib.load(get_array_path(store, record)).items():
        np.testing.assert_array_equal(getattr(predictions, name), expected, strict=True)


@pytest.mark.parametrize(("platform", "is_verified"), [("linux", False), ("win32", True)])
def test_load_for_users_or_on_windows_holds_no_file_mapping(monkeypatch, platform, is_verified):
    store = make_store()
    record = save_record(store)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        predictions = store.load(record, is_verified=is_verified)
    with get_array_path(store, record).open("r+b") as file:
        file.write(bytes(1000))
    assert (predictions.oof == make_predictions().oof).all()


class SideEffectOnUnpickle:
    def __reduce__(self):
        return Path.touch, (Path("marker").resolve(),)


@pytest.mark.parametrize("payload", [SideEffectOnUnpickle(), np.array([SideEffectOnUnpickle()])])
def test_load_pickle_with_matching_checksum_runs_nothing(payload):
    store = make_store()
    record = save_record(store)
    joblib.dump(vars(make_predictions()) | {"oof": payload}, get_array_path(store, record))
    record = store.publish(replace(record, checksum=digest_file(get_array_path(store, record))))
    with pytest.raises(CorruptRecordError):
        store.load(record)
    assert not Path("marker").exists()
    assert "corrupt" in store.describe_stale_records(store.get_current_records())[0]


@pytest.mark.parametrize("key", ["../../../documents", "{cwd}/documents", "link", "..", 7])
def test_remove_path_in_stored_json_deletes_nothing_outside(key):
    store = make_store()
    record = save_record(store)
    Path("documents").mkdir()
    Path("documents/file").touch()
    name_directory = store.paths.predictions_directory / "a"
    (name_directory / "link").symlink_to(Path("documents").resolve())
    stored_key = key.format(cwd=Path.cwd()) if isinstance(key, str) else key
    (name_directory / "order.json").write_text(json.dumps([record.key, stored_key]))
    store.remove_superseded()
    assert store.get_record("a") == record
    store.remove_records(["a"])
    assert Path("documents/file").exists()


def test_store_nested_ensemble_follows_its_members():
    store = make_store()
    member = save_record(store, "model")
    save_record(store, "other")
    for name in ("inner", "a-outer"):
        member = store.publish(replace(save_record(store, name), members={member.name: member.key}))
    assert store.get_current_records().keys() == {"model", "other", "inner", "a-outer"}
    save_record(store, "model", version=1)
    assert store.get_current_records().keys() == {"model", "other"}
    store.remove_records(["model"])
    assert store.list_names() == ["other"]


def test_store_manifest_of_another_directory_is_ignored():
    store = make_store()
    save_record(store, "a")
    (store.paths.predictions_directory / "a").rename(store.paths.predictions_directory / "b")
    assert not store.get_current_records()


def test_save_name_that_differs_only_in_case_is_refused():
    store = make_store()
    save_record(store, "lightgbm")
    with pytest.raises(OofkitError, match="only in case from the record 'lightgbm'"):
        save_record(store, "LightGBM")


def test_validate_record_name_device_name_on_windows_is_refused(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(OofkitError, match="device name"):
        patch.setattr(sys, "platform", "win32")
        validate_record_name("aux")


def test_checkpoint_edited_input_file_is_discarded():
    store = make_store()
    path = store.paths.root / "extra.txt"
    path.write_text("first")
    register_file(store, path)
    store.save_checkpoint("a", "k0", "fold0", {"values": np.arange(3)})
    assert store.load_checkpoint("a", "k0", "fold0")["values"].tolist() == [0, 1, 2]
    path.write_text("second")
    assert store.load_checkpoint("a", "k0", "fold0") is None


def test_artifact_record_with_input_files_follows_its_final_key():
    store = make_store()
    path = store.paths.root / "extra.txt"
    path.write_text("first")
    register_file(store, path)
    store.save_artifact("a", "k0", "fold0", b"model")
    record = save_record(store)
    assert store.find_record("a", record.cache_key.digest) == record
    assert store.load_artifact("a", record.key, "fold0") == b"model"
    path.write_text("second")
    assert store.find_record("a", record.cache_key.digest) is None


def test_artifact_corrupt_or_removed_is_missing_and_predictions_remain():
    store = make_store()
    record = save_record(store)
    store.save_artifact("a", record.key, "fold0", b"model")
    path = next(store.paths.predictions_directory.rglob("fold0"))
    path.write_bytes(path.read_bytes()[:-1])
    assert store.load_artifact("a", record.key, "fold0") is None
    assert store.get_artifact_size("a", record.key) == path.stat().st_size
    store.remove_artifacts("a", record.key)
    assert store.get_artifact_size("a", record.key) == 0
    assert store.verify(record)

"""TabICL's real loading path, with a small checkpoint of random weights."""

import pickle

import numpy as np
import pytest
from model_data import fit_model, make_matrix, make_signal_target

from oofkit import OofkitError
from oofkit.models import MODELS
from oofkit.models.base import FitOptions

tabicl = pytest.importorskip("tabicl")
torch = pytest.importorskip("torch")
X = make_matrix(60)


def write_checkpoint(path, class_count):
    config = {
        "max_classes": 10 if class_count else 0,
        "embed_dim": 16,
        "col_num_inds": 4,
        **dict.fromkeys(("col_num_blocks", "row_num_blocks", "icl_num_blocks"), 1),
        **dict.fromkeys(("col_nhead", "row_nhead", "icl_nhead"), 2),
    }
    torch.manual_seed(0)
    network = tabicl._model.TabICL(**config)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    torch.save({"config": config, "state_dict": network.state_dict()}, path)


@pytest.mark.parametrize(("class_count", "shape"), [(0, (60,)), (2, (60,)), (3, (60, 3))])
def test_fit_local_checkpoint_predicts_rows_independently(class_count, shape, tmp_path):
    path = tmp_path / "small.ckpt"
    write_checkpoint(path, class_count)
    params = {"model_path": str(path), "allow_auto_download": False}
    model = fit_model("tabicl", X, make_signal_target(X, class_count), params)
    predictions = model.predict(X)
    assert predictions.shape == shape
    assert np.ptp(predictions, axis=0).all()
    restored = pickle.loads(pickle.dumps(model))
    assert restored.predict(X.take(slice(10))) == pytest.approx(predictions[:10], abs=1e-4)


def test_fit_unreachable_checkpoint_names_model_path(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(OofkitError, match="model_path"):
        fit_model("tabicl", X, make_signal_target(X, 2))


def test_unpickle_model_from_a_gpu_predicts_without_one(monkeypatch, tmp_path):
    write_checkpoint(tmp_path / "small.ckpt", 2)
    params = {"model_path": str(tmp_path / "small.ckpt"), "allow_auto_download": False}
    model = MODELS["tabicl"](params, FitOptions(device="cuda"))
    with monkeypatch.context() as patch:
        patch.setattr("tabicl._sklearn.base.resolve_torch_device", lambda _: torch.device("cpu"))
        model.fit(X, make_signal_target(X, 2))
    restored = pickle.loads(pickle.dumps(model))
    assert restored.predict(X) == pytest.approx(model.predict(X), abs=1e-4)

"""Saved networks from a GPU, simulated by the device names in their pickles."""

import pickle

import pytest
from model_data import fit_model, make_matrix, make_signal_target

from oofkit.models import MODELS

pytestmark = pytest.mark.skipif(
    bool(MODELS["realmlp"].get_unavailable_reason()), reason="requires the extra nets"
)


@pytest.mark.parametrize("name", ["realmlp", "tabm"])
def test_unpickle_model_from_a_gpu_predicts_on_the_cpu(name, monkeypatch):
    import torch

    X = make_matrix(200)
    model = fit_model(name, X, make_signal_target(X, 2), {"n_epochs": 1})
    expected = model.predict(X)
    interface = model._estimator[0].cv_alg_interface_
    if name == "realmlp":
        interface.device = "cuda:0"
    else:
        interface.sub_split_interfaces[0].device_ = torch.device("cuda:0")
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
    assert pickle.loads(pickle.dumps(model)).predict(X) == pytest.approx(expected)

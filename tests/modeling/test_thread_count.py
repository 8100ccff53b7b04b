"""When a running XGBoost fit adopts a new thread count."""

import numpy as np
import pytest
import xgboost

from foldproof.data.encoding import Encoder, Feature
from foldproof.modeling.learners import TrainingData, XGBoostLearner


@pytest.mark.parametrize(
    ("settings", "expected_calls"),
    [
        ({}, [{"nthread": 2}]),
        ({"device": "cpu"}, [{"nthread": 2}]),
        ({"device": "cuda"}, []),
        ({"device": "cuda:0"}, []),
        ({"device": "gpu"}, []),
    ],
    ids=repr,
)
def test_only_cpu_fit_is_reconfigured_when_cores_become_free(monkeypatch, settings, expected_calls):
    # Without this check, XGBoost falls back to the CPU where there is no GPU.
    monkeypatch.setattr(XGBoostLearner, "_require_gpu", lambda *_: None)
    batch = np.arange(100, dtype=np.float32)[:, None], np.arange(100, dtype=np.int16) % 2
    encoder = Encoder(features=[Feature(field="x:", name="", kind="number")])
    thread_count, calls = 1, []
    learner = XGBoostLearner(
        TrainingData([batch].__iter__, 100, 100, [50, 50], encoder, None, 1_000), lambda: thread_count
    )
    learner.start(settings, False, batch[0])
    monkeypatch.setattr(xgboost.Booster, "set_param", lambda _, params: calls.append(params))
    learner.add_tree(0)
    thread_count = 2
    for tree in (1, 2):
        learner.add_tree(tree)
        learner.predict_validation_margins()
    assert calls == expected_calls

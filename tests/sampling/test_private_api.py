"""Contract tests for the private API of imbalanced-learn and scikit-learn that foldproof depends on."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import foldproof

SIGNATURES = {
    "imblearn.over_sampling:SMOTE._make_samples": (
        "(self, X, y_dtype, y_type, nn_data, nn_num, n_samples, step_size=1.0, y=None)"
    ),
    "imblearn.over_sampling:SMOTEN._make_samples": "(self, X_class, klass, y_dtype, nn_indices, n_samples)",
    **{
        f"imblearn.over_sampling:{sampler}._generate_samples": (
            "(self, X, nn_data, nn_num, rows, cols, steps, y_type=None, y=None)"
        )
        for sampler in ("SMOTE", "BorderlineSMOTE", "SVMSMOTE", "KMeansSMOTE")
    },
    "imblearn.over_sampling:KMeansSMOTE._find_cluster_sparsity": "(self, X)",
    "imblearn.over_sampling.base:BaseOverSampler._check_X_y": "(self, X, y, accept_sparse=None)",
    "imblearn.over_sampling.base:BaseOverSampler._fit_resample": "(self, X, y, **params)",
    "sklearn.utils._param_validation:Interval": "(type, left, right, *, closed)",
    "sklearn.utils._param_validation:StrOptions": "(options, *, deprecated=None)",
}
PRIVATE_USE = re.compile(
    r"^\s*from (?:sklearn|imblearn)[\w.]* import .*\b_"
    r"|^\s*(?:from|import) (?:sklearn|imblearn)[\w.]*\._"
    r"|\._(?:make_samples|generate_samples|find_cluster_sparsity|check_X_y|fit_resample|parameter_constraints)\b",
    re.MULTILINE,
)


@pytest.mark.parametrize("name", SIGNATURES)
def test_private_signature_is_unchanged(name):
    assert str(inspect.signature(pkgutil.resolve_name(name))) == SIGNATURES[name]


def test_base_parameter_constraints_are_unchanged():
    constraints = pkgutil.resolve_name("imblearn.over_sampling.base:BaseOverSampler._parameter_constraints")
    assert set(constraints) == {"sampling_strategy", "random_state"}


def test_only_adapter_uses_private_api():
    package = Path(foldproof.__file__).parent
    modules = [path for path in package.rglob("*.py") if PRIVATE_USE.search(path.read_text(encoding="utf-8"))]
    assert modules == [package / "sampling" / "imblearn_adapter.py"]

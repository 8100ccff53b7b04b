"""foldproof's sampler and cross-validator, for use in scikit-learn pipelines."""

from foldproof.sklearn.smote import SMOTE
from foldproof.sklearn.walk_forward import WalkForward

__all__ = ["SMOTE", "WalkForward"]

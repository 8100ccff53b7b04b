"""Environment variables that must be set before any import. pyproject.toml loads this ahead of conftest.py."""

import gc
import os
from pathlib import Path

for name in list(os.environ):
    if name.startswith(("PREFECT_API", "FOLDPROOF_KEY", "AWS_")):
        del os.environ[name]
# The developer's profile may name a real server.
os.environ["PREFECT_PROFILES_PATH"] = str(Path(__file__).with_name("no-profiles.toml"))

# Tests share the cores, and busy-waiting OpenMP threads would make a fit many times slower.
os.environ["OMP_WAIT_POLICY"] = "passive"
os.environ["OPENBLAS_NUM_THREADS"] = "1"

# As the command line does: the libraries make millions of objects that are long-lived.
gc.set_threshold(200_000, 20, 20)

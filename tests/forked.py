"""Runs without Prefect in child processes. The fork server preloads the libraries, which saves seconds."""

import multiprocessing
import os
import signal

from foldproof.config import load_config
from foldproof.pipeline.context import RunRequest
from foldproof.pipeline.run import run_pipeline

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["foldproof.pipeline.run"])


def run_config(config):
    """Run the pipeline of `config`, and return the status and the model's digest."""
    outcome = run_pipeline(load_config(config), RunRequest())
    return outcome.status, outcome.manifest.model_sha256


def run_until_killed(config, call, after):
    """Run the pipeline, and raise SIGKILL before or `after` the first `os.<call>` on an archive path."""
    original = getattr(os, call)

    def call_and_kill(*arguments):
        if "/archive/" not in str(arguments[-1]):
            return original(*arguments)
        if after:
            original(*arguments)
        return signal.raise_signal(signal.SIGKILL)

    setattr(os, call, call_and_kill)
    run_config(config)

"""Prefect tasks: the steps of a run, with their logs, progress and artifacts."""

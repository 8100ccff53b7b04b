"""Verification, tracing, comparison and export of the evidence in an archive."""

"""Leakage guards and data-quality checks. Each is a pure function of rows and records."""

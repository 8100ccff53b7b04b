"""Scoring of frames, files, streams and HTTP requests."""

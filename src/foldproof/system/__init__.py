"""Processes, threads, memory, paths and installed software."""

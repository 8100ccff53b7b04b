"""Oversampling, with the provenance of each synthetic row."""

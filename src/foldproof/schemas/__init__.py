"""Stored records, as frozen values. This package performs no I/O."""

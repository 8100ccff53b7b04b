"""Readers that turn files, databases, Delta tables and frames into tables with a parsed time column."""

"""Prefect flows for ingestion, training, backfills and maintenance, with their parameters and final states."""

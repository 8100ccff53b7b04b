"""Text output, HTML pages, figures and OpenLineage events."""

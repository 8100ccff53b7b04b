"""The archive: published versions, their content-addressed objects and the signed log."""

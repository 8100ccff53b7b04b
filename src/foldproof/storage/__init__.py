"""File and object storage in a local directory, S3 or a zip file."""

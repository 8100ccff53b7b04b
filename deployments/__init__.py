"""Where flows run: the Prefect server, schedules and serving."""

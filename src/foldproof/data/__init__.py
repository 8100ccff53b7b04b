"""Daily partitions, labels, splits and encoding."""

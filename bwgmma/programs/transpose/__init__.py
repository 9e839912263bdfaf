"""The job that transposes a matrix."""

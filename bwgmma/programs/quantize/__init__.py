"""The job that turns rows into codes and scales."""

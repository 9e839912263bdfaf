"""The job of attention."""

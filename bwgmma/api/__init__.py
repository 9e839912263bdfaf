"""The functions that users call. They check their arguments and build graphs."""

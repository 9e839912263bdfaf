"""From graphs to an image."""

"""The job that convolves an image on the array."""

"""The job that pools an image, or convolves each of its channels, on the vector unit."""

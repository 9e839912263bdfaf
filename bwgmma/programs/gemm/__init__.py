"""The job that multiplies matrices in any format."""

"""The tile beside a real CPU, both as RTL."""

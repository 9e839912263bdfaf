"""Driving the tile: a link to a running simulator, and the two hosts that can be at its other end."""

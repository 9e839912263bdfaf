"""Work for the tile, as operations over named buffers."""

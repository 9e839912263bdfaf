"""What a CPU beside the tile needs: the C driver, and the headers and register descriptions."""

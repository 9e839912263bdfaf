"""How long the tile and its memories take."""

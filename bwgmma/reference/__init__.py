"""Files that are generated from the tables of instructions and registers."""

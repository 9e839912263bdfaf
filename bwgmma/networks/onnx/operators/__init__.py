"""The functions of the table of operators."""

"""Finding, installing and running simulators, compilers and synthesis."""

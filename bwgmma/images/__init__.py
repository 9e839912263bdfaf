"""The stored image: one file with all that a network or a language model needs to run."""

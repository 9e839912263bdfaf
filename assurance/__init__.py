"""Evidence beyond the testbenches: proofs, and runs over every input."""

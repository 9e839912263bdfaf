"""Evidence beyond the benches: proofs, and runs over every input."""

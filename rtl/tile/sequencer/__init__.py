"""The sequencer, which runs jobs without the host: their order, their fetch, and the core that executes them."""

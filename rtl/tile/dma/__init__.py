"""The AXI buses, and the bursts that copies make on them."""

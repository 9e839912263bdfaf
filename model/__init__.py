"""The golden model: what every unit computes, in numpy."""

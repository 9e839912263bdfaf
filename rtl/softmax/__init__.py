"""The softmax unit and its stages: maximum, exponential, sum, reciprocal and scaling."""

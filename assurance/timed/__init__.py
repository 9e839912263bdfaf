"""The timed bench: fixed stretches of work on the default tile, held to the model's values and to recorded cycles."""

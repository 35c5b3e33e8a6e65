"""Tables that a Python program holds, as the input of a run and as its result."""

"""Reading and writing local files safely: sources, text, atomic writes and scratch tables."""

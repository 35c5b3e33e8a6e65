"""The commands that work through a file or a folder."""

"""The worker's side of extraction: from a file to page images, and from those to a checked record."""

"""`forebay run`: from the rows of a table to requests, and from their replies to results."""

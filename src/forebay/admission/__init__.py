"""Pure decisions on how much a server gets: the size of a request, and the search for each server's limit."""

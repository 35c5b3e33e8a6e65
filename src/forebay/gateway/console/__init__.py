"""The console's pages and the page of the API."""

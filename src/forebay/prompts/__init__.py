"""A file of prompts as a batch: from its rows to requests, and from the replies to results."""

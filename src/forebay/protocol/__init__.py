"""The OpenAI wire format: what Forebay relies on is validated, and everything else passes through."""

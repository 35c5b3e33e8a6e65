"""`forebay extract`: from a folder of documents to jobs, and from their outcomes to records."""

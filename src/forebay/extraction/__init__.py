"""A folder of documents as a batch: finding the files, and keeping one record for each."""

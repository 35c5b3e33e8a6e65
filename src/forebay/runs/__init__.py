"""A run of a batch from its flags to its end, for the commands and for `forebay.run` alike."""

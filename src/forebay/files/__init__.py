"""Reading and writing files safely, here or in a store: sources, folders, text, atomic writes, scratch tables."""

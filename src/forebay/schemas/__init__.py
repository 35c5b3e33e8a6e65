"""The shapes that answers are held to, in the forms in which people write them."""

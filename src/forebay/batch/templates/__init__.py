"""Jinja over a row's columns: prompts, conditions, and what a cell counts as in them."""

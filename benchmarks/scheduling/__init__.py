"""Fairness and admission, measured on real workers."""

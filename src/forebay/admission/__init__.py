"""Decides how much work a server may have: measures each request, and searches for each server's limit."""

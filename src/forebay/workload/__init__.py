"""Replaying traffic at servers, and reporting on how they took it."""

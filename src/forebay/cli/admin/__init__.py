"""The commands with which an operator looks at a shared queue and changes it."""

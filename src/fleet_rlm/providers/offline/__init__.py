"""Sandboxes on this machine, confined by the operating system."""

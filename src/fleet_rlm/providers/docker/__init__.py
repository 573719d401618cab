"""Sandboxes in containers, through the `docker` SDK."""

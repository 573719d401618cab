"""Sandboxes on Daytona. `v2/` and `v0/` are its two APIs, and the rest is what they share."""

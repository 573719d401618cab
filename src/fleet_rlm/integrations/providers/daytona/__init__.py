"""The interpreter, and sandboxes on Daytona."""

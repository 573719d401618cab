"""The host's side of a sandbox, on any provider."""

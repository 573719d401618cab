"""The base for a provider that can only run a command, and reach its stdin and stdout."""

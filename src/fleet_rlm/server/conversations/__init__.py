"""Conversations: the service, each one that is open in this process, and its files."""

"""Conversations in SQLite or PostgreSQL. `docs/storage.md` describes the tables and the lease."""

"""Alembic's entry point. `database.py` hands it a connection that holds the migration lock."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], version_table="fleet_rlm_version")
context.run_migrations()

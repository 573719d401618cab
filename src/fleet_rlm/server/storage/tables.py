"""The schema as it is now. A change here needs a file in `migrations/versions`."""

from sqlalchemy import JSON, Column, DateTime, Double, ForeignKey, Index, Integer, MetaData, String, Table, Text

metadata = MetaData()

# What a user wrote is stored as JSON, because PostgreSQL's text cannot hold a NUL.
conversations = Table(
    "conversations",
    metadata,
    Column("id", String(32), primary_key=True),
    Column("owner", Text, nullable=False),
    Column("title", JSON, nullable=False),
    Column("created_at", DateTime(timezone=True), nullable=False),
    Column("updated_at", DateTime(timezone=True), nullable=False),
    Column("revision", Integer, nullable=False),
    Column("manifest", Text, nullable=False),
    Column("lease", String(32)),
    Column("lease_ends", Double, nullable=False),
    Index("conversations_by_owner", "owner", "updated_at"),
)

turns = Table(
    "turns",
    metadata,
    Column("id", String(64), primary_key=True),
    Column("conversation_id", ForeignKey("conversations.id", ondelete="CASCADE"), nullable=False),
    Column("number", Integer, nullable=False),
    Column("message", JSON, nullable=False),
    Column("status", String(16), nullable=False),
    Column("lease", String(32), nullable=False),
    Column("created_at", DateTime(timezone=True), nullable=False),
    Index("turns_in_order", "conversation_id", "number", unique=True),
)

events = Table(
    "events",
    metadata,
    Column("turn_id", ForeignKey("turns.id", ondelete="CASCADE"), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("body", Text, nullable=False),
)

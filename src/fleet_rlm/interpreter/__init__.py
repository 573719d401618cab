"""`DaytonaInterpreter` and what goes with it, on any provider: its factory, pool, sessions and snapshots."""

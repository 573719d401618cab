"""Running DSPy programs under one budget, with one stream of events."""

"""Scoring `ask`: rewards, a module for optimisers, datasets and generated tasks."""

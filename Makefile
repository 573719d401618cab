.PHONY: test-fast test-live lint format quality-gate bench

test-fast:
	uv run pytest -n 2

test-live:
	uv run pytest -m live

lint:
	uv run ruff check .
	uv run ruff format --check .
	uv run mypy
	uv run lint-imports

format:
	uv run ruff check --fix .
	uv run ruff format .

quality-gate: lint test-fast

bench:
	uv run python benchmarks/local.py
	uv run python benchmarks/remote.py

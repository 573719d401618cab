.PHONY: test test-fast test-daytona test-ws test-observability test-live coverage lint format quality-gate bench

test:
	uv run pytest -n 2

test-fast:
	uv run pytest -n 2 -m "not live and not slow"

test-daytona:
	uv run pytest -n 2 -m "daytona and not live"

test-ws:
	uv run pytest -n 2 tests/ui/ws tests/unit/test_ws_*.py

test-observability:
	uv run pytest -n 2 -k "mlflow or posthog or analytics or observability"

coverage:
	uv run coverage erase
	uv run coverage run -m pytest -n 2 -p driver_coverage
	uv run coverage combine --quiet
	uv run coverage report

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

quality-gate: lint test

bench:
	uv run python benchmarks/local.py
	uv run python benchmarks/remote.py

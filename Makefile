.PHONY: test test-fast test-matrix test-daytona test-ws test-observability test-live test-projects
.PHONY: lint-hosts test-coding test-installs coverage lint format quality-gate bench

test:
	uv run pytest

test-fast:
	uv run pytest -m "not live and not slow"

test-matrix:
	uv run pytest --matrix

test-daytona:
	uv run pytest -m "daytona and not live"

test-ws:
	uv run pytest tests/ui/ws tests/unit/test_ws_*.py

test-observability:
	uv run pytest -k "mlflow or posthog or analytics or observability"

test-live:
	uv run pytest -m live

test-projects:
	uv run python benchmarks/projects.py

test-coding:
	PYTHONPATH=tests/plugins uv run python benchmarks/coding.py

test-installs:
	uv run pytest tests/installs.py

test-wine:
	tests/wine/run

coverage:
	uv run coverage erase
	uv run coverage run -m pytest -p driver_coverage
	uv run coverage combine --quiet
	uv run coverage report

lint: lint-hosts
	uv run ruff check .
	uv run ruff format --check .
	uv run mypy
	uv run lint-imports

# Finds names that the standard library lacks on another host. It reads no other package, which keeps it quick,
# so only those errors count.
lint-hosts:
	for platform in win32 darwin; do \
	  uv run mypy src --platform $$platform --config-file= --cache-dir .mypy_cache/$$platform --no-site-packages \
	    --ignore-missing-imports --follow-imports silent --exclude '/(driver|offline|emulator)/|/relay.py' \
	  | awk '/error: Module/ { print; bad = 1 } /^(Found|Success)/ { ran = 1 } END { exit bad || !ran }' || exit 1; \
	done

format:
	uv run ruff check --fix .
	uv run ruff format .

quality-gate: lint test

bench:
	uv run python benchmarks/tokens.py
	uv run python benchmarks/local.py
	uv run python benchmarks/remote.py
	uv run python benchmarks/ask.py --beside-dspy
	uv run python benchmarks/search.py
	uv run python benchmarks/containers.py

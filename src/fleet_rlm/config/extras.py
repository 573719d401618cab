"""Which extras are installed."""

from importlib.util import find_spec

_SERVER = ("alembic", "fastapi", "jwt", "sqlalchemy", "uvicorn", "websockets")

# One module would prove nothing: MLflow brings FastAPI, and Daytona's 0.x SDK brings aiohttp.
EXTRAS = {
    "docker": ("docker",),
    "documents": ("markitdown",),
    "mcp": ("mcp", *_SERVER),
    "mlflow": ("mlflow",),
    "postgres": ("psycopg", *_SERVER),
    "posthog": ("posthog",),
    "server": _SERVER,
    "testing": ("aiohttp", "pytest"),
    "v0": ("daytona_sdk",),
}


def is_installed(extra: str) -> bool:
    return all(map(find_spec, EXTRAS[extra]))

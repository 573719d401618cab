"""The `daytona` provider, on the v2 API of the `daytona` package."""

from importlib import import_module

# httpx would import these at its first request, on our background loop, where a fork can catch them half done.
for _name in "certifi", "httpcore", "anyio._backends._asyncio":
    import_module(_name)

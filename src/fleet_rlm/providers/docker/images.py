"""Pulling images, and building snapshots: each is the image `fleet-rlm-snapshot:<name>`."""

import io
import sys
from collections.abc import Callable
from dataclasses import replace
from time import monotonic

from fleet_rlm.errors import ImageError
from fleet_rlm.providers.daytona.specs import dockerfile
from fleet_rlm.providers.docker.engine import Engine, status_ignored
from fleet_rlm.sandbox.progress import progress_bar
from fleet_rlm.sandbox.snapshots import SnapshotRecipe, without_colours

DEFAULT_IMAGE = "python:3.12-slim"
_SNAPSHOTS = "fleet-rlm-snapshot"


def snapshot_image(name: str) -> str:
    return f"{_SNAPSHOTS}:{name}"


def snapshot_names(engine: Engine) -> list[str]:
    with engine.client("The snapshots could not be listed", ImageError) as api:
        tags = [tag.rpartition(":") for image in api.images(_SNAPSHOTS) for tag in image["RepoTags"] or ()]
    return sorted(name for repository, _, name in tags if repository.rpartition("/")[2] == _SNAPSHOTS)


def ensure_pulled(engine: Engine, image: str) -> None:
    """Pull the image, unless the engine has it."""
    failure = f"The image {image!r} is not in the engine and could not be pulled. Check its name, or `docker login`"
    with engine.client(failure, ImageError) as api:
        with status_ignored(404):
            api.inspect_image(image)
            return
        print(f"fleet-rlm: pulling the image {image}", file=sys.stderr)
        done, total = dict[str, int](), dict[str, int]()
        with progress_bar(100) as show:
            for event in api.pull(image, stream=True, decode=True):
                if "error" in event:
                    raise ImageError(f"{failure}: {event['error']}")
                if event.get("status") == "Downloading" and (layer := event["progressDetail"]).get("total"):
                    done[event["id"]], total[event["id"]] = layer.get("current", 0), layer["total"]
                    show(f"Pulling {image}", 100 * sum(done.values()) / sum(total.values()))


def build(engine: Engine, recipe: SnapshotRecipe, on_log: Callable[[str], object], timeout: float) -> None:
    """The engine abandons a build whose client has left, and tags only one that succeeded."""
    base = recipe.base_image or DEFAULT_IMAGE
    source = io.BytesIO(dockerfile(replace(recipe, base_image=base)).encode())
    ensure_pulled(engine, base)
    failure, deadline, last = f"The snapshot {recipe.name!r} could not be built", monotonic() + timeout, list[str]()
    with engine.client(failure, ImageError) as api:
        tag = snapshot_image(recipe.name)
        for event in api.build(fileobj=source, tag=tag, rm=True, forcerm=True, decode=True, timeout=timeout):
            for line in filter(str.strip, without_colours(event.get("stream", "")).splitlines()):
                on_log(line)
                last = [*last[-9:], line]
            if "error" in event:
                raise ImageError("\n".join([f"{failure}: {event['error']}", *last]))
            if monotonic() > deadline:
                raise ImageError(f"{failure} within {timeout:g} s.")

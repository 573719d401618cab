"""Sandboxes in containers. Volumes are the engine's, and snapshots are images."""

from collections.abc import Callable

from fleet_rlm.errors import ConfigurationError, ImageError, SandboxError
from fleet_rlm.providers.docker import images
from fleet_rlm.providers.docker.container import DEFAULT_MEMORY_MIB, Container, DockerSandbox, remove
from fleet_rlm.providers.docker.engine import Engine
from fleet_rlm.sandbox.labels import OURS, is_ours
from fleet_rlm.sandbox.provider import Provider, Sandbox, SandboxInfo, SandboxRequest
from fleet_rlm.sandbox.snapshots import SnapshotInfo, SnapshotRecipe, default_recipe
from fleet_rlm.sandbox.spec import SandboxSpec

_PREFIX = "fleet-rlm-"
_OURS = {"label": [f"{name}={value}" for name, value in OURS.items()]}
_CANNOT_HONOUR = {
    "python": "that environment is on this machine, and no folder of it is mounted",
    "disk_mib": "most engines cannot limit a container's disk",
    "file_size_mib": "it does not limit files",
}


class DockerProvider(Provider):
    """Containers of the engine that the `docker` command would use. They end with their host."""

    name = "docker"

    def __init__(self) -> None:
        self._engine = Engine()

    @staticmethod
    def sizes_for(spec: SandboxSpec, memory_mib: int, input_mib: float) -> dict[str, int]:
        return {"memory_mib": max(memory_mib, DEFAULT_MEMORY_MIB)}

    def check(self) -> str:
        with self._engine.client("The engine did not say its version") as api:
            version = api.version()
        if version["Os"] != "linux":
            raise SandboxError("The Docker engine runs Windows containers. Switch it to Linux containers.")
        return f"engine {version['Version']} at {self._engine.address}; {super().check()}"

    def create(self, request: SandboxRequest) -> Sandbox:
        _check(request.spec)
        image = self._image_for(request.spec)
        volume = self._open_volume(request.volume_name) if request.volume_name else None
        return DockerSandbox(Container(self._engine, image, request, volume), request)

    def list_sandboxes(self) -> list[SandboxInfo]:
        with self._engine.client("The containers could not be listed") as api:
            found = api.containers(all=True, filters=_OURS)
        return [
            SandboxInfo(item["Names"][0].lstrip("/"), item["State"].replace("running", "started"), item["Labels"])
            for item in found
            if item["Names"]  # One that is being removed has none.
        ]

    def delete_sandbox(self, sandbox_id: str) -> None:
        remove(self._engine, sandbox_id)

    def list_volumes(self) -> list[str]:
        with self._engine.client("The volumes could not be listed") as api:
            return sorted(item["Name"].removeprefix(_PREFIX) for item in api.volumes(_OURS.copy())["Volumes"] or ())

    def delete_volume(self, name: str) -> None:
        if name not in self.list_volumes():
            raise SandboxError(f"There is no volume {name!r}.")
        with self._engine.client(f"The volume {name!r} could not be removed") as api:
            api.remove_volume(_PREFIX + name)

    def list_snapshots(self) -> list[SnapshotInfo]:
        return [SnapshotInfo(name, "ready") for name in images.snapshot_names(self._engine)]

    def find_snapshot(self, name: str) -> SnapshotInfo | None:
        return next((snapshot for snapshot in self.list_snapshots() if snapshot.name == name), None)

    def build_snapshot(self, recipe: SnapshotRecipe, on_log: Callable[[str], object], timeout: float) -> SnapshotInfo:
        if not self.find_snapshot(recipe.name):
            images.build(self._engine, recipe, on_log, timeout)
        return SnapshotInfo(recipe.name, "ready")

    def delete_snapshot(self, name: str) -> None:
        if not self.find_snapshot(name):
            raise ImageError(f"There is no snapshot {name!r}.")
        with self._engine.client(f"The snapshot {name!r} could not be removed", ImageError) as api:
            api.remove_image(images.snapshot_image(name))

    def _image_for(self, spec: SandboxSpec) -> str:
        if not spec.image and self.find_snapshot(snapshot := spec.snapshot or default_recipe().name):
            return images.snapshot_image(snapshot)
        if spec.snapshot:
            raise ImageError(
                f"The Docker engine has no snapshot {spec.snapshot!r}. Make it with `fleet-rlm snapshot build "
                "--provider docker`, or see those that exist with `fleet-rlm snapshot list --provider docker`."
            )
        images.ensure_pulled(self._engine, image := spec.image or images.DEFAULT_IMAGE)
        return image

    def _open_volume(self, name: str) -> str:
        with self._engine.client(f"The volume {name!r} could not be made") as api:
            volume = api.create_volume(_PREFIX + name, labels=OURS)  # gives the one that exists
        if not is_ours(volume["Labels"]):
            raise SandboxError(f"The Docker volume {_PREFIX}{name} was not made by fleet-rlm. Choose another name.")
        return _PREFIX + name


def _check(spec: SandboxSpec) -> None:
    for field, reason in _CANNOT_HONOUR.items():
        if getattr(spec, field):
            raise ConfigurationError(f"The docker provider cannot honour SandboxSpec.{field}: {reason}. Leave it out.")
    if spec.network and spec.network is not True:
        raise ConfigurationError(
            "The docker provider cannot honour an allow-list in SandboxSpec.network. "
            "Give network=True to open all of the network, or use Daytona."
        )

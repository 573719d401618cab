"""The fields that we read from replies. Releases of the server differ in the others."""

from pydantic import BaseModel, ConfigDict, RootModel
from pydantic.alias_generators import to_camel


class _Reply(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)


class Resource(_Reply):
    """A volume, a snapshot or a sandbox."""

    id: str
    name: str
    state: str = "unknown"
    error_reason: str | None = None


class Sandbox(Resource):
    labels: dict[str, str] = {}
    desired_state: str | None = None
    toolbox_proxy_url: str = ""
    network_block_all: bool | None = None
    network_allow_list: str | None = None
    domain_allow_list: str | None = None

    @property
    def is_deleted(self) -> bool:
        return self.state in ("destroying", "destroyed") or self.desired_state == "destroyed"


class SandboxPage(_Reply):
    items: list[Sandbox]
    next_cursor: str | None = None


class Snapshot(Resource):
    general: bool = False
    """Whether it is the platform's own."""


class SnapshotPage(_Reply):
    items: list[Snapshot]
    total_pages: int


class Volumes(RootModel[list[Resource]]):
    pass


class Link(_Reply):
    url: str


class Command(_Reply):
    cmd_id: str

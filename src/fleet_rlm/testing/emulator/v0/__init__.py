"""Daytona's 0.x API, under `/api`. It covers what fleet-rlm uses, and answers 501 to options that it would ignore."""

from aiohttp import web

from fleet_rlm.testing.emulator.cloud import Cloud
from fleet_rlm.testing.emulator.faults import Faults
from fleet_rlm.testing.emulator.v0.access import Access
from fleet_rlm.testing.emulator.v0.files import FileRoutes
from fleet_rlm.testing.emulator.v0.sandboxes import SandboxRoutes
from fleet_rlm.testing.emulator.v0.sessions import SessionRoutes
from fleet_rlm.testing.emulator.v0.snapshots import SnapshotRoutes
from fleet_rlm.testing.emulator.v0.volumes import VolumeRoutes


def install(app: web.Application, cloud: Cloud, faults: Faults) -> None:
    """Call this before another API is installed, whose middlewares then never see these requests."""
    app.middlewares.append(Access(cloud).admit)
    snapshots, volumes = SnapshotRoutes(cloud, faults), VolumeRoutes(cloud)
    sandboxes = SandboxRoutes(cloud, snapshots, volumes)
    for group in sandboxes, snapshots, volumes, SessionRoutes(cloud, faults), FileRoutes():
        app.add_routes(group.routes())

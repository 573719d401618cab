"""Daytona's v2 API. It covers what fleet-rlm uses, and answers 501 to options that it would otherwise ignore."""

from aiohttp import web

from fleet_rlm.testing.emulator.cloud import Cloud
from fleet_rlm.testing.emulator.faults import Faults
from fleet_rlm.testing.emulator.v2.access import Access
from fleet_rlm.testing.emulator.v2.build_logs import BuildLogRoutes
from fleet_rlm.testing.emulator.v2.files import FileRoutes
from fleet_rlm.testing.emulator.v2.images import ImageRoutes
from fleet_rlm.testing.emulator.v2.processes import ProcessRoutes
from fleet_rlm.testing.emulator.v2.sandboxes import SandboxRoutes
from fleet_rlm.testing.emulator.v2.volumes import VolumeRoutes
from fleet_rlm.testing.emulator.v2.wire import word_refusals


def install(app: web.Application, cloud: Cloud, faults: Faults) -> None:
    access = Access(cloud)
    app.middlewares.extend([word_refusals, access.check])
    for group in (
        SandboxRoutes(cloud, access),
        ImageRoutes(cloud),
        BuildLogRoutes(cloud.images, faults),
        VolumeRoutes(cloud),
        ProcessRoutes(cloud, faults),
        FileRoutes(),
    ):
        app.add_routes(group.routes())

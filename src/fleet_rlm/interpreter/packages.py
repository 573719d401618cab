"""`SandboxSpec.packages`. Requirements become a snapshot; local projects are built, and unpacked in each sandbox.

A project stays out of the snapshot so that an edit costs one small build, and because Daytona builds from a Dockerfile
alone.
"""

import os
import re
from collections.abc import Sequence

from packaging.utils import canonicalize_name

from fleet_rlm.errors import ConfigurationError
from fleet_rlm.interpreter.building import Progress, ensure_snapshot
from fleet_rlm.interpreter.projects import OpenSession, Project, built
from fleet_rlm.interpreter.requirements import for_extras, from_an_index, name_of, parse, split_extras
from fleet_rlm.providers.offline.provider import OfflineProvider
from fleet_rlm.sandbox.provider import Provider, with_snapshots
from fleet_rlm.sandbox.snapshots import SnapshotRecipe, content_name, default_recipe
from fleet_rlm.sandbox.spec import SandboxSpec


def prepare(spec: SandboxSpec, provider: Provider, open_session: OpenSession) -> tuple[SandboxSpec, list[Project]]:
    """Build what is not built yet. Gives the spec for the provider, and the projects to install in its sandbox."""
    asked = [package for package in spec.packages if not os.path.isabs(package)]
    local = [split_extras(package) for package in spec.packages if os.path.isabs(package)]
    for package in asked:
        # An installer would take it for a path, and build a folder there on the host.
        if re.search(r"[@/]|\.whl$", package) and not re.match(r"([^@/]*@\s*)?[\w+]+://", package):
            raise ConfigurationError(f"Give a local project by a path that starts with . or /, not as {package!r}.")
    is_offline = isinstance(provider, OfflineProvider)
    if is_offline and spec.image:
        return spec, []  # for the provider to refuse
    with Progress() as progress:
        projects = [(built(path, open_session, progress), extras) for path, extras in local]
        for project, _ in projects:
            if not (project.pure or is_offline):
                raise ConfigurationError(
                    f"{project.source} has compiled code, which is built for this machine and not for {provider.name}. "
                    "Use the offline provider, or an image that has it."
                )
        needed = _dependencies(projects, asked)
        changes: dict[str, object] = {"packages": ()}
        if requirements := tuple(dict.fromkeys([*asked, *needed])):
            if isinstance(provider, OfflineProvider):
                recipe = provider.recipe_adding(requirements, wheels_only=bool(needed))
            else:
                recipe = _recipe_on_image(requirements, spec.image)
            if provider.name == "daytona-v0" and (spec.cpu or spec.memory_mib or spec.disk_mib):
                # There a snapshot fixes the size, so the sandbox is asked for with the Dockerfile, which is cached too.
                changes = {"packages": recipe.packages}
            else:
                ensure_snapshot(with_snapshots(provider), recipe, requirements, progress)
                changes |= {"snapshot": recipe.name, "image": None}
    return spec.model_copy(update=changes), [project for project, _ in projects]


def _recipe_on_image(requirements: tuple[str, ...], image: str | None) -> SnapshotRecipe:
    """With no image, the default snapshot's packages come too, but for those that are named."""
    if not image:
        named = set(map(name_of, requirements))
        requirements += tuple(package for package in default_recipe().packages if name_of(package) not in named)
    return SnapshotRecipe(content_name(requirements, image), requirements, image)


def _dependencies(projects: Sequence[tuple[Project, set[str]]], asked: list[str]) -> list[str]:
    """What the projects need from an index. One may need another of them, or its own extras."""
    by_name = {project.name: project for project, _ in projects}
    pending = [(project, extra) for project, extras in projects for extra in ("", *sorted(extras))]
    needed = []
    for project, extra in pending:
        for requirement in for_extras(parse(project.requires, project.source), extra):
            if other := by_name.get(name := canonicalize_name(requirement.name)):
                pending += [(other, more) for more in sorted(requirement.extras) if (other, more) not in pending]
            elif not (requirement.url and name in map(name_of, asked)):
                needed.append(from_an_index(requirement, project.source))
    return needed

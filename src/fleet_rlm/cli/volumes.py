"""`fleet-rlm volume`. Files are reached through a short-lived sandbox that has the volume."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Annotated

import typer

import fleet_rlm
from fleet_rlm.cli import options
from fleet_rlm.cli.console import fail, print_json, print_rows, write

if TYPE_CHECKING:
    from fleet_rlm.sandbox.files import Files

app = typer.Typer(help="Manage volumes: storage that outlives sandboxes.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(metavar="VOLUME")]


@contextmanager
def _opened(name: str, provider: str, *, create: bool = False) -> Iterator["Files"]:
    runtime = fleet_rlm.DaytonaSandboxRuntime(provider=provider)
    if not create and name not in runtime.list_volumes():
        fail(f"There is no volume {name!r}. `fleet-rlm volume ls` lists them.")
    with runtime.create_session(volume_name=name) as session:
        yield session.volume


@app.command()
def ls(
    name: Annotated[str | None, typer.Argument(metavar="[VOLUME]")] = None,
    path: Annotated[str, typer.Argument()] = ".",
    depth: Annotated[int, typer.Option(min=1, help="Levels of folders to list.")] = 8,
    limit: Annotated[int, typer.Option(min=1, help="Entries to list.")] = 2000,
    provider: options.Provider = "auto",
    as_json: options.Json = False,
) -> None:
    """List the volumes, or the files in one."""
    if name is None:
        names = fleet_rlm.DaytonaSandboxRuntime(provider=provider).list_volumes()
        print_rows([{"name": name} for name in names], as_json=as_json, if_none="There are no volumes.")
        return
    with _opened(name, provider) as volume:
        tree = volume.tree(path, depth, limit)
    if as_json:
        print_json(asdict(tree))
        return
    print_rows([asdict(entry) for entry in tree.entries], if_none="It is empty.")
    if tree.truncated:
        print("There is more: raise --depth or --limit.", file=sys.stderr)


@app.command()
def cat(name: Name, path: str, provider: options.Provider = "auto") -> None:
    """Print a file."""
    with _opened(name, provider) as volume, tempfile.TemporaryDirectory() as folder:
        head, copy = volume.read_head(path), Path(folder, "file")
        if head.truncated:
            volume.download(path, copy)
        else:
            copy.write_bytes(head.content)
        if sys.stdout.isatty():
            with copy.open(encoding="utf-8-sig", errors="replace") as text:
                while piece := text.read(2**20):
                    write(piece, sys.stdout)
        else:
            with copy.open("rb") as file:
                shutil.copyfileobj(file, sys.stdout.buffer)


@app.command()
def put(
    name: Name,
    source: Path,
    path: Annotated[str, typer.Argument(help="With a final /, the folder to put it in.")] = "./",
    provider: options.Provider = "auto",
) -> None:
    """Copy a file or folder to a volume, which is made if need be."""
    if not source.exists():
        fail(f"{source} does not exist.")
    with _opened(name, provider, create=True) as volume:
        volume.upload(source, path + Path(os.path.abspath(source)).name if path.endswith("/") else path)


@app.command()
def get(
    name: Name, path: str, target: Annotated[Path, typer.Argument()] = Path(), provider: options.Provider = "auto"
) -> None:
    """Copy a file or folder from a volume. If the target is a folder, it goes in there."""
    inside = PurePosixPath(path).name if PurePosixPath(path).name not in ("", "..") else name
    with _opened(name, provider) as volume:
        volume.download(path, target / inside if target.is_dir() else target)


@app.command()
def rm(
    name: Name,
    path: Annotated[str | None, typer.Argument()] = None,
    recursive: Annotated[bool, typer.Option("--recursive", "-r", help="Remove a folder and all in it.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="Delete the whole volume.")] = False,
    provider: options.Provider = "auto",
) -> None:
    """Remove a file, a folder or a whole volume."""
    if everything == (path is not None):
        raise typer.BadParameter("give a path, or --all to delete the whole volume.")
    if path is None:
        fleet_rlm.DaytonaSandboxRuntime(provider=provider).delete_volume(name)
    else:
        with _opened(name, provider) as volume:
            volume.remove(path, recursive=recursive)

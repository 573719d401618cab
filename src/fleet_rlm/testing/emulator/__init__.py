"""Daytona on loopback: the unmodified SDK talks to it, and offline sandboxes stand behind it.

server.py, network.py, faults.py    what a test holds, the wire, and what goes wrong on it
v2/, v0/                            the routes and bodies of each API
wire.py, files.py                   what those have in common
cloud.py and the rest               sandboxes, images, volumes, processes and files, whichever API asks
"""

from fleet_rlm.testing.emulator.server import Emulator

__all__ = ["Emulator"]

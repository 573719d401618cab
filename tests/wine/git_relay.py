"""Stands in for git.exe: hands the call to Linux's git, which the fixture `git` of windows_user.py serves."""

import os
import sys
from xmlrpc.client import ServerProxy

variables = {name: value for name, value in os.environ.items() if name.startswith(("GIT_", "FLEET_RLM_ORIGIN"))}
with ServerProxy(os.environ["LINUX_GIT_URL"], use_builtin_types=True) as linux:
    status, stdout, stderr = linux.git(sys.argv[1:], os.getcwd(), variables, sys.stdin.buffer.read())
sys.stdout.buffer.write(stdout)
sys.stderr.buffer.write(stderr)
sys.exit(status)

"""Runs code on another machine, with all the rights of the account that ssh logs in to."""

import os
import shlex

from fleet_rlm import CommandProvider, ConfigurationError


class SshProvider(CommandProvider):
    name = "ssh"
    isolation = "ssh"

    def __init__(self, host=None):
        self.host = host or os.environ.get("SANDBOX_SSH_HOST")
        if not self.host:
            raise ConfigurationError("Set SANDBOX_SSH_HOST to the machine that is to run the code.")

    def command(self, argv, spec):
        # ssh hands its command to a shell, so the words are quoted.
        return ["ssh", "-T", "-o", "BatchMode=yes", "--", self.host, shlex.join(argv)]

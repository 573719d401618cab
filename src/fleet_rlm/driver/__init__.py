"""The half that runs in the sandbox: standard library only, Python 3.10 or later."""

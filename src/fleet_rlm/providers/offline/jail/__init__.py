"""What confines an offline sandbox. It stays on the host's machine, and is not shipped to Daytona.

host - warden (unconfined) - command (confined) - whatever that starts

With namespaces there are two wardens. The second is the sandbox's process 1, and sees what the command sees.
"""

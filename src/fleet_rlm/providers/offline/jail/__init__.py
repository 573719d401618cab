"""What confines an offline sandbox. It stays on the host's machine, and is not shipped to Daytona.

host - warden (unconfined) - command (confined) - whatever that starts
"""

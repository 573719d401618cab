"""The half that runs in the sandbox: standard library only, Python 3.10 or later.

    supervisor, slot, poller, protocol, output    the process that keeps the connection
    worker, mailbox, interrupts, libc             the process that holds the variables
    checkpoint, open_file, recovery, heap         its copies, for rollback and forks
    native_threads, moving, pickling              a fresh worker, where a copy would lack native threads
    runner, cells, notebook, host, media          running a cell
    imports, reloading                            what a cell's `import` gives
    startup, plain_tier                           making up for what an offline sandbox lacks
    values, arrays, tables, transfer              values on their way to and from the host
    helpers/                                      what a cell can call
    jobs, citations, quotes, survey, folders      the host's other work here, and where things are
    agent_tools, statuses                         the agent's tools

The host names `supervisor`, `jobs` and `agent_tools` in sandboxes that an older release started, so those stay here.
"""

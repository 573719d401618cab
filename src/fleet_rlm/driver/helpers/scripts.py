"""Running a file as `python FILE` does."""

import sys


def _run_script(source: str, name: str) -> None:
    import atexit
    import threading

    from ..cells import register_source

    namespace = vars(sys.modules["__main__"])
    namespace["__file__"], sys.argv = name, [name]
    try:
        register_source(source, name)
        exec(compile(source, name, "exec", dont_inherit=True), namespace)
    finally:
        if not isinstance(sys.exc_info()[1], KeyboardInterrupt):
            # Python's own two last steps. Joining threads by hand would wait for ever for an idle executor.
            threading._shutdown()  # type: ignore[attr-defined]
            atexit._run_exitfuncs()

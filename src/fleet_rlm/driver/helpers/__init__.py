"""The functions that every cell can call. The model is shown each one's signature and first docstring line.

To add one, write it in the module of its kind, and list it in `HELPERS` and in docs/helpers.md. The host imports this
package too, on any system.
"""

from __future__ import annotations

from .chunking import chunk_by_headers, chunk_by_json_keys, chunk_by_size, chunk_by_timestamps
from .files import find_files, list_files, read_file
from .host_cells import _enter_files, _preview, _preview_files, _run_script
from .processes import kill_process, read_process_logs, run, start_background_process
from .recursion import _load_context, sub_rlm, sub_rlm_batched
from .search import grep, search_files
from .text import add_buffer, clear_buffer, get_buffer, peek, regex_extract
from .volume import load_from_volume, save_to_volume

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

HELPERS: dict[str, Callable[..., Any]] = {
    helper.__name__: helper
    for helper in (
        peek,
        grep,
        regex_extract,
        chunk_by_size,
        chunk_by_headers,
        chunk_by_timestamps,
        chunk_by_json_keys,
        add_buffer,
        get_buffer,
        clear_buffer,
        read_file,
        list_files,
        find_files,
        search_files,
        run,
        start_background_process,
        read_process_logs,
        kill_process,
        save_to_volume,
        load_from_volume,
        sub_rlm,
        sub_rlm_batched,
        # These serve the host's own cells.
        _enter_files,
        _load_context,
        _preview,
        _preview_files,
        _run_script,
    )
}

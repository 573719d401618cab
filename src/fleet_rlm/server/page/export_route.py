"""Taking a conversation away as one file."""

import sys

from fastapi import APIRouter
from fastapi.responses import HTMLResponse, Response

from fleet_rlm.config.concern import known_secrets
from fleet_rlm.runs.redaction import Redactor
from fleet_rlm.server.conversations.service import Conversation
from fleet_rlm.server.page.export import ExportedTurn, turns_as_html
from fleet_rlm.server.routes import CurrentCaller
from fleet_rlm.server.services import Caller

router = APIRouter(prefix="/sessions", tags=["sessions"])


# As the `response_class`, HTML would be documented as the type of its errors too.
@router.get("/{session_id}/export", response_class=Response, responses={200: {"content": {"text/html": {}}}})
async def export_session(caller: CurrentCaller, session_id: str) -> HTMLResponse:
    """Every turn, with its files, as one HTML file that loads nothing."""
    conversation = await caller.services.conversations.read(caller.identity, session_id)
    html = await caller.in_thread(lambda: _as_html(caller, conversation))
    return HTMLResponse(html, headers={"Content-Disposition": f'attachment; filename="{conversation.id}.html"'})


def _as_html(caller: Caller, conversation: Conversation) -> str:
    models = filter(None, [caller.config.lm, caller.config.sub_lm])
    redactor = Redactor([*known_secrets(), *(getattr(lm, "kwargs", {}).get("api_key") for lm in models)])

    def redacted(text: str) -> str:  # Messages are stored as they were written, unlike events.
        return redactor.text(text, sys.maxsize)

    turns = [
        ExportedTurn(redacted(turn.message), turn.events, caller.run_log(turn.id).artifacts)
        for turn in conversation.turns
    ]
    title = redacted(conversation.title) or "Untitled"
    return turns_as_html(turns, title=title, heading=title, timestamp=conversation.created_at.isoformat())

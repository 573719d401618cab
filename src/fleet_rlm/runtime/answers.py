"""Telling an answer from the stand-in that a stopped run gives in its place."""

from fleet_rlm.runs.observed import NO_ANSWER

NO_REPLY = "I had to stop before I had a reply."


def is_no_answer(answer: object) -> bool:
    return answer is None or (isinstance(answer, str) and answer.startswith((NO_ANSWER, NO_REPLY)))

"""A web service with an RLM behind it. A request that runs out of time gives its sandbox back.

    uv run python examples/service.py
    curl localhost:8000/answer --json '{"text": "3 red, 4 blue", "question": "How many in all?", "seconds": 60}'

The model is DSPY_LM_MODEL.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvicorn
from fastapi import FastAPI, HTTPException, Request
from pydantic import BaseModel, Field

from fleet_rlm import RLM, Budget, SandboxPool


class Question(BaseModel):
    """The body of a request."""

    text: str
    question: str
    seconds: float = Field(60, gt=0, le=600)


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, RLM]]:
    """One RLM serves every request. Two run at a time, and the others wait."""
    with SandboxPool(size=1, max_sandboxes=2) as pool:
        yield {"rlm": RLM("text, question -> answer", interpreter_factory=pool, budget=Budget(max_calls=30))}


app = FastAPI(lifespan=lifespan)


@app.post("/answer")
async def answer(asked: Question, request: Request) -> dict[str, object]:
    """The answer, or 504 when the time is up."""
    try:
        async with asyncio.timeout(asked.seconds):
            result = await request.state.rlm.acall(text=asked.text, question=asked.question)
    except TimeoutError:
        raise HTTPException(504, "There was no answer in time.") from None
    return {"answer": result.answer, "stopped_by": result.stopped_by, "usage": result.usage.to_dict()}


if __name__ == "__main__":
    uvicorn.run(app)

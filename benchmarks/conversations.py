"""Many users at once on `fleet-rlm serve-api`, with a scripted model: are all events there, and does /health answer?

uv run python benchmarks/conversations.py [--conversations 100] [--model-seconds 1] [--database-url URL]
"""

import argparse
import asyncio
import http.client
import json
import multiprocessing
import os
import secrets
import statistics
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Event

import httpx
import jwt
import psutil
from websockets.asyncio.client import connect

REPLY = " ".join(f"word{number}" for number in range(40))


def serve(options: argparse.Namespace, home: str, secret: str, output: Connection) -> None:
    """The command itself, so that its socket and its collector are the ones that users get."""
    os.environ |= {
        "FLEET_RLM_HOME": home,
        "FLEET_RLM_ENV_PATH": os.devnull,
        "FLEET_RLM_JWT_SECRET": secret,
        "DATABASE_URL": options.database_url or f"sqlite:///{home}/load.db",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    }
    import dspy

    from fleet_rlm import cli
    from fleet_rlm.testing import ScriptedLM, say, use_tool

    def model(prompt: str) -> object:
        time.sleep(options.model_seconds)
        if "I will use " in prompt:
            return say(REPLY)
        if options.sandboxes:
            return use_tool("run_python", code="print(6 * 7)")
        return use_tool("core_memory_replace", block="scratchpad", text="Working.")

    dspy.configure(lm=ScriptedLM(model))
    sys.stdout = os.fdopen(os.dup(output.fileno()), "w")
    sys.argv[1:] = ["serve-api", "--port", "0", "--provider", "offline"]
    cli.main()


def login(user: int, secret: str) -> dict[str, str]:
    token = jwt.encode({"sub": f"user{user}", "tid": "load", "exp": time.time() + 3600}, secret)
    return {"Authorization": f"Bearer {token}"}


def probe(port: int, stop: Event, results: Connection) -> None:
    """In a process of its own, so that the clients' work is not in its times."""
    connection, times = http.client.HTTPConnection("127.0.0.1", port), []
    while not stop.wait(0.02):
        start = time.perf_counter()
        connection.request("GET", "/health")
        assert json.load(connection.getresponse()) == {"status": "ok"}
        times.append((time.perf_counter() - start) * 1000)
    results.send(times)


async def converse(port: int, headers: dict[str, str], turns: int) -> tuple[str, list[list[dict]]]:
    """Each turn drops its socket after the first event, and resumes on a new one."""
    url, session_id, seen = f"ws://127.0.0.1:{port}/api/v1/ws/chat", None, []
    options = {"additional_headers": headers, "open_timeout": None, "proxy": None}
    for number in range(turns):
        async with connect(url, **options) as websocket:
            await websocket.send(json.dumps({"type": "message", "content": f"Turn {number}", "session_id": session_id}))
            session_id = json.loads(await websocket.recv())["session_id"]
            seen.append(events := [json.loads(await websocket.recv())["event"]])
        async with connect(url, **options) as websocket:
            await websocket.send(json.dumps({"type": "resume", "session_id": session_id, "after": events[0]["id"]}))
            while events[-1]["kind"] not in ("final", "error", "cancelled"):
                events.append(json.loads(await websocket.recv())["event"])
    return session_id, seen


def is_whole(events: list[dict], saved: list[dict]) -> bool:
    numbers = [int(event["id"].rpartition(".")[2]) for event in events]
    streamed = "".join(event["text"] for event in events if event["kind"] == "assistant_token")
    in_order = numbers == list(range(1, len(events) + 1))
    return in_order and events == saved and events[-1]["kind"] == "final" and streamed == REPLY


async def measure(port: int, secret: str, options: argparse.Namespace, server: psutil.Process) -> bool:
    users = [login(user, secret) for user in range(options.conversations)]
    await converse(port, users[0], 1)  # The first turn pays for imports.
    stop, (results, sender) = multiprocessing.Event(), multiprocessing.Pipe(duplex=False)
    multiprocessing.Process(target=probe, args=(port, stop, sender), daemon=True).start()
    start, cpu = time.perf_counter(), sum(server.cpu_times()[:2])
    done = await asyncio.gather(*(converse(port, headers, options.turns) for headers in users))
    seconds, cpu = time.perf_counter() - start, sum(server.cpu_times()[:2]) - cpu
    stop.set()
    times, broken = results.recv(), 0
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}/api/v1", trust_env=False) as client:
        for headers, (session_id, seen) in zip(users, done, strict=True):
            saved = (await client.get(f"/sessions/{session_id}", headers=headers)).json()["turns"]
            broken += sum(not is_whole(events, turn["events"]) for events, turn in zip(seen, saved, strict=True))
    turns = [events for _, seen in done for events in seen]
    p50, p99 = (statistics.quantiles(times, n=100, method="inclusive")[index] for index in (49, 98))
    print(f"{len(turns)} turns, {sum(map(len, turns))} events, {broken} turns with one lost or out of order")
    memory = server.memory_info().rss / 2**20
    print(f"{seconds:.1f} s, {cpu:.1f} s of the server's CPU ({cpu / len(turns):.3f} s a turn), {memory:.0f} MiB")
    print(f"/health: p50 {p50:.1f} ms, p99 {p99:.1f} ms, max {max(times):.0f} ms of {len(times)} requests")
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    return not broken and p99 < 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversations", type=int, default=100, help="the server runs at most 128 turns at once")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--model-seconds", type=float, default=1)
    parser.add_argument("--sandboxes", action="store_true", help="each conversation runs code in an offline sandbox")
    parser.add_argument("--database-url")
    options, secret = parser.parse_args(), secrets.token_hex()
    with tempfile.TemporaryDirectory() as home:
        printed, output = multiprocessing.Pipe(duplex=False)
        server = multiprocessing.Process(target=serve, args=(options, home, secret, output))
        server.start()
        output.close()  # Or a server that has died would still be waited for.
        try:
            with open(printed.fileno(), closefd=False) as lines:
                port = httpx.URL(lines.readline().strip()).port or sys.exit("The server did not start.")
            passed = asyncio.run(measure(port, secret, options, psutil.Process(server.pid)))
        finally:
            server.terminate()
            server.join()
    sys.exit(not passed)


if __name__ == "__main__":
    main()

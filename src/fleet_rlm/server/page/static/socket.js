// The WebSocket, which comes back by itself. It raises `open` and `close`; `changed` and `deleted` with a
// conversation's id; and `frame` for whatever else answers no request.
import { address, request, token } from "./api.js";

const lost = () => new Error("The connection to the server is lost. Try again when it is back.");
const PATIENCE_MS = 3000;

export class Socket extends EventTarget {
  #socket;
  #waiting = new Map();
  #requests = 0;
  #failures = 0;

  get isOpen() {
    return this.#socket?.readyState === WebSocket.OPEN;
  }

  connect() {
    const url = address("ws/chat").href.replace(/^http/, "ws");
    this.#socket = Object.assign(new WebSocket(url, ["fleet-rlm", `bearer.${token()}`]), {
      // What is read after `open` can miss no change.
      onopen: () => this.ask({ type: "watch" }).then(() => this.dispatchEvent(new Event("open")), () => {}),
      onmessage: ({ data }) => this.#receive(JSON.parse(data)),
      onclose: () => {
        for (const { reject } of this.#waiting.values()) reject(lost());
        this.#waiting.clear();
        this.dispatchEvent(new Event("close"));
        this.#retry();
      },
    });
  }

  send(frame) {
    if (this.isOpen) this.#socket.send(JSON.stringify(frame));
  }

  /** The frame that answers this one. */
  async ask(frame) {
    if (!this.isOpen) {
      const signal = AbortSignal.timeout(PATIENCE_MS);
      await new Promise((resolve, reject) => {
        this.addEventListener("open", resolve, { signal });
        signal.onabort = () => reject(lost());
      });
    }
    const request_id = String(++this.#requests);
    this.send({ ...frame, request_id });
    return new Promise((resolve, reject) => this.#waiting.set(request_id, { resolve, reject }));
  }

  #receive(frame) {
    this.#failures = 0;
    const waiting = this.#waiting.get(frame.request_id);
    this.#waiting.delete(frame.request_id);
    if (frame.type === "changed")
      this.dispatchEvent(new CustomEvent(frame.deleted ? "deleted" : "changed", { detail: frame.session_id }));
    else if (!waiting) this.dispatchEvent(new CustomEvent("frame", { detail: frame }));
    else if (frame.type === "error") waiting.reject(Object.assign(new Error(frame.message), { code: frame.code }));
    else waiting.resolve(frame);
  }

  /** Asks over HTTP first, which tells a server that is down from a token that has run out. */
  #retry() {
    const attempt = () =>
      request("GET", "auth/me").then(
        () => this.connect(),
        () => token() && this.#retry(),
      );
    setTimeout(attempt, Math.min(5000, 250 * 2 ** this.#failures++));
  }
}

// What a running turn waits for, and since when.
import { toolAction } from "./words.js";

const ON_ITS_WAY = ["fetching", "starting", "sandbox_starting", "sending_files", "building"];
// These come while the same wait goes on.
const MEANWHILE = ["cell_output", "model_waiting", "artifact"];

export class Waiting {
  static disconnected = false; // Then nobody can tell whether a turn still runs.
  #open = new Map(); // The events that opened a node, oldest first.
  #what = "Waiting for the model";
  #since;

  constructor(started) {
    this.#since = started ? Date.parse(started) : Date.now();
  }

  add(event) {
    const { kind, text, payload } = event;
    if (MEANWHILE.includes(payload.code ?? kind)) return;
    if (["rlm_executing", "reasoning_step", "tool_call"].includes(kind)) this.#open.set(event.id, event);
    if (payload.code === "ended") this.#open.delete(event.parent_id);
    const before = this.#what;
    if (kind === "hitl_request") this.#what = "Waiting for you";
    else if (payload.code === "model_retry") this.#what = "Trying the model again";
    else if (ON_ITS_WAY.includes(payload.code)) this.#what = payload.code === "building" ? "Building the sandbox" : text;
    else this.#what = this.#innermost();
    const goesOn = this.#what === before && ["model_retry", "building"].includes(payload.code);
    if (!goesOn) this.#since = Date.parse(event.timestamp);
  }

  toString() {
    if (Waiting.disconnected) return "Waiting for the server";
    const seconds = Math.floor((Date.now() - this.#since) / 1000);
    const minutes = seconds >= 60 ? `${Math.floor(seconds / 60)} min ` : "";
    return seconds >= 1 ? `${this.#what}, ${minutes}${seconds % 60} s` : this.#what;
  }

  #innermost() {
    const { kind, text, payload } = [...this.#open.values()].at(-1) ?? {};
    if (kind === "tool_call") return `Running “${toolAction(text)}”`;
    return payload?.source ? "Running its code" : "Waiting for the model";
  }
}

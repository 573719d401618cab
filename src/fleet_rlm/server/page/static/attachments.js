// One conversation's uploads, those on their way included. They go on whatever screen is shown.
import { address, json, request, token } from "./api.js";
import { count } from "./run/format.js";

const CUT_SHORT = "The connection was lost, or a file changed or could not be read. Try again.";
const NAMES_SHOWN = 5;
const byConversation = new Map();

addEventListener("beforeunload", (event) => {
  if ([...byConversation.values()].some(({ transfers }) => transfers.size)) event.preventDefault();
});

/** It raises `change` whenever one of its public fields has changed. */
export class Attachments extends EventTarget {
  stored = []; // As the server has them.
  transfers = new Set(); // Each is `{ name, isFolder, size, sent, cancel }`.
  notes = []; // Each is `[tone, text]`.
  #queue = Promise.resolve();
  #losses = 0;
  #waits = 0;

  /** `id` is missing until the conversation is on the server. */
  static of(id) {
    if (id && !byConversation.has(id)) byConversation.set(id, new Attachments());
    return byConversation.get(id) ?? new Attachments();
  }

  /** Items are as `picking.js` makes them. One goes at a time, so that each is checked against the room that is left. */
  add(items, conversation) {
    if (!this.transfers.size) this.notes = [];
    for (const item of items) {
      const stopper = new AbortController();
      const cancel = () => (stopper.abort(), this.#losses++, end());
      const transfer = { name: item.name, isFolder: !item.file, size: item.file?.size, sent: 0, cancel };
      const end = () => (this.transfers.delete(transfer), this.#changed());
      const fail = ({ message }) => {
        if (stopper.signal.aborted) return;
        this.#losses++;
        this.notes.push(["bad", `${item.name} was not uploaded. ${message}`]);
      };
      this.transfers.add(transfer);
      const send = () => this.#send(item, transfer, conversation, stopper.signal);
      this.#queue = this.#queue.then(send).catch(fail).then(end);
    }
    this.#changed();
  }

  /** Waits for all that are on their way, and says whether a message may go. Of two that wait, only the later may. */
  async arrived() {
    const [losses, wait] = [this.#losses, ++this.#waits];
    const waiting = ["warn", "Your message will be sent when the upload has finished."];
    this.notes = this.transfers.size ? [...this.notes, waiting] : [];
    this.#changed();
    while (this.transfers.size) await new Promise((next) => this.addEventListener("change", next, { once: true }));
    this.notes = this.notes.filter((note) => note !== waiting);
    const isLatest = wait === this.#waits;
    if (isLatest && losses !== this.#losses) this.notes.push(["warn", "Your message was not sent, as a file is missing."]);
    this.#changed();
    return isLatest && losses === this.#losses;
  }

  restore(stored) {
    this.stored = stored;
    this.#changed();
  }

  async remove(name, conversation) {
    await request("DELETE", `${await conversation.route()}/uploads/${encodeURIComponent(name)}`);
    this.notes = this.notes.filter(([, text]) => !text.includes(name));
    this.restore(this.#allBut(name));
  }

  cancelAll() {
    for (const transfer of this.transfers) transfer.cancel();
  }

  async #send({ name, file, list }, transfer, conversation, signal) {
    signal.throwIfAborted();
    const route = await conversation.route();
    byConversation.set(conversation.id, this);
    const folder = await list?.((await json("GET", "uploads/limits")).max_folder_files);
    const files = folder?.files.map(([, each]) => each) ?? [file];
    if (!files.length) throw new Error(`It has no files${folder.skipped.size ? ` but ${some(folder.skipped)}` : ""}.`);
    transfer.size = files.reduce((sum, { size }) => sum + size, 0);
    this.#changed();
    await request("POST", `${route}/upload-check`, { name, size_bytes: transfer.size, file_count: files.length });

    const listing = folder?.files.map(([path, { size }]) => [path.toWellFormed(), size]);
    const body = folder ? new Blob([`${JSON.stringify(listing)}\n`, ...files]) : file;
    const progress = (part) => ((transfer.sent = part * transfer.size), this.#changed());
    const to = `${route}/uploads/${encodeURIComponent(name)}?folder=${Boolean(folder)}`;
    const { left_out = [], ...upload } = await post(to, body, progress, signal);

    this.stored = [...this.#allBut(upload.name), upload];
    if (upload.name !== name) this.notes.push(["warn", `Both are kept: the new ${name} is called ${upload.name}.`]);
    const leftOut = [...(folder?.skipped ?? []), ...left_out];
    if (leftOut.length) this.notes.push(["warn", `${upload.name} went without ${some(leftOut)}.`]);
  }

  #allBut(name) {
    return this.stored.filter((upload) => upload.name !== name);
  }

  #changed() {
    this.dispatchEvent(new Event("change"));
  }
}

function some([...names]) {
  const more = names.length - NAMES_SHOWN;
  return names.slice(0, NAMES_SHOWN).join(", ") + (more > 0 ? ` and ${count(more, "other")}` : "");
}

/** Not `fetch`, which tells no progress. The browser reads the body from the disk as it goes. */
function post(route, body, progress, signal) {
  signal.throwIfAborted();
  return new Promise((resolve, reject) => {
    const call = new XMLHttpRequest();
    call.open("POST", address(route));
    call.setRequestHeader("Authorization", `Bearer ${token()}`);
    call.setRequestHeader("Content-Type", "application/octet-stream");
    call.responseType = "json";
    call.upload.onprogress = ({ loaded, total }) => progress(loaded / total);
    call.onloadend = () => {
      if (call.status === 201) return resolve(call.response);
      const bare = call.status ? `The server answered ${call.status}.` : CUT_SHORT;
      reject(new Error(call.response?.message ?? bare));
    };
    signal.onabort = () => call.abort();
    call.send(body);
  });
}

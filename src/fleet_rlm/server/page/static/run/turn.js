// One turn: the request, the tree, the reply, and the files and sources that came with it.
import { sources } from "./citations.js";
import { fill, h, icon, iconButton, notice, setMarkdown } from "./dom.js";
import { fileView } from "./files.js";
import { RunTree } from "./tree.js";
import { inPlainWords, standInInWords } from "./words.js";

// The run got over these, so they stay in the tree.
const PASSING = ["unreadable_reply", "delegate_fallback", "context_window", "finalize_evidence_gate_recovery"];
const REDRAW_MS = 120;

export class TurnView {
  ended = false;
  #reply = "";
  #stale = false; // The next token starts the reply again.
  #drawing = false;
  #citations = [];
  #link = null;
  #files = new Map();

  /** `markdown(text, citations)` promises HTML, and `file(name)` a blob. */
  constructor(request, { markdown, file, open = true, started }) {
    Object.assign(this, { markdown, file, tree: new RunTree(open, started) });
    for (const part of ["notices", "prose", "files", "ending", "actions"]) this[part] = h(`div.${part}`);
    this.request = h("div.request", h("h2.unseen", "Request"), request);
    const parts = [this.request, this.tree.element, this.notices, this.prose, this.files, this.ending, this.actions];
    this.element = h("article.turn", parts);
  }

  add(event) {
    const { kind, text, payload } = event;
    if (kind === "assistant_token") {
      this.#show((this.#stale ? "" : this.#reply) + text);
      this.#stale = false;
    } else if (kind === "final") {
      this.#citations = (payload.citations ?? []).filter((each) => each?.end_line >= 0); // A cut list ends in a note.
      const [list, link] = sources(this.#citations);
      this.#link = link;
      this.#show(standInInWords(text));
      this.#end(payload, list);
      if (navigator.clipboard) this.actions.append(this.#copyButton());
    } else if (payload.code === "interrupted") this.cutShort(text);
    else if (payload.code === "save_failed" && payload.reply) {
      this.#show(payload.reply);
      this.#end(payload, notice("bad", h("strong", "Not saved. "), text));
    } else if (kind === "error")
      this.#end(payload, notice("bad", h("strong", "This turn failed. "), inPlainWords(text)));
    else if (kind === "cancelled") this.#end(payload, notice("warn", "Stopped. What it had done stays done."));
    else if (kind === "warning" && this.#concernsReply(event)) this.notices.append(notice("warn", inPlainWords(text)));
    else if (payload.code === "artifact") this.#addFile(payload);
    else {
      this.#stale ||= kind === "reasoning_step" || kind === "warning";
      this.tree.add(event);
    }
  }

  /** For a turn that has no last event. */
  cutShort(why) {
    if (!this.ended) this.#end({}, notice("warn", h("strong", "Cut short. "), why));
  }

  #concernsReply(warning) {
    return !PASSING.includes(warning.payload.code) && !this.tree.parentOf(warning).inChild;
  }

  #end(totals, content) {
    this.ended = true;
    this.tree.finish(totals);
    fill(this.ending, content);
  }

  #addFile({ name, size_bytes }) {
    this.#files.get(name)?.remove();
    this.#files.set(name, this.files.appendChild(fileView(name, size_bytes, () => this.file(name))));
  }

  #copyButton() {
    const button = iconButton("copy", "Copy the reply", async () => {
      await navigator.clipboard.writeText(this.#reply);
      fill(button, icon("check"));
      setTimeout(() => fill(button, icon("copy")), 1500);
    });
    return button;
  }

  /** One rendering at a time, always of the newest text. */
  async #show(reply) {
    this.#reply = reply;
    if (this.#drawing) return;
    this.#drawing = true;
    await null; // A saved turn's events come all at once.
    for (let text, link; text !== this.#reply || link !== this.#link;) {
      [text, link] = [this.#reply, this.#link];
      const html = await this.markdown(text, this.#citations).catch(() => null);
      if (html === null) fill(this.prose, h("p.verbatim", text));
      else setMarkdown(this.prose, html);
      link?.(this.prose);
      if (!this.ended) await new Promise((resolve) => setTimeout(resolve, REDRAW_MS));
    }
    this.#drawing = false;
  }
}

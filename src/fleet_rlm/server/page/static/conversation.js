// One conversation: its turns, kept in step with the server through reloads and lost connections.
import { escapePath, json, request } from "./api.js";
import { approval } from "./approval.js";
import { Composer } from "./composer.js";
import { offerFeedback } from "./feedback.js";
import { h } from "./run/dom.js";
import { TurnView } from "./run/turn.js";
import { welcome } from "./welcome.js";

const RETRY_MS = 2000;
const markdown = async (text) => (await json("POST", "markdown", { text })).html;
const numberOf = (event) => +event.id.split(".").pop();

export class Conversation {
  #turns = new Map();
  #creating = null;
  #unconfirmed = null; // A message that was sent, and may have arrived though no answer did.
  #follows = true; // Whether the view keeps to the end as it grows.

  /** Without an `id`, it is made on the server when it is first needed. */
  constructor(id, shell) {
    Object.assign(this, { id, shell });
    this.composer = new Composer(this);
    this.column = h("div.column.turns");
    const scroller = h("div.scroller", this.column);
    this.element = h("div.conversation", scroller, this.composer.element);
    this.composer.takeDrops(this.element);
    this.#keepToEnd(scroller);
    const { socket, signal } = shell;
    socket.addEventListener("open", () => this.#sync(), { signal });
    socket.addEventListener("frame", ({ detail }) => detail.session_id === this.id && this.#receive(detail), {
      signal,
    });
    shell.setTitle(id ? "Conversation" : "New conversation");
    if (id) this.#sync();
    else this.#welcome();
  }

  /** Its route, once it exists. */
  async route() {
    this.id ??= await (this.#creating ??= this.#create().finally(() => (this.#creating = null)));
    return `sessions/${this.id}`;
  }

  async send(fields) {
    await this.route();
    this.#unconfirmed = fields.content;
    try {
      const { turn_id } = await this.shell.socket.ask({ type: "message", session_id: this.id, ...fields });
      if (!this.#turns.size) this.shell.setTitle(fields.content.slice(0, 80));
      this.#follows = true;
      this.#turn(turn_id, fields.content, true);
      this.shell.announce("Working.");
      this.shell.sidebar.refresh();
    } catch (error) {
      if (error.code === "turn_running") this.#sync(); // Another tab started it.
      throw error;
    }
  }

  cancel() {
    return this.shell.socket.ask({ type: "cancel", session_id: this.id });
  }

  async #create() {
    const { id } = await json("POST", "sessions");
    this.composer.moveDraft(id);
    if (!this.shell.signal.aborted) history.replaceState(null, "", `#c/${id}`);
    this.shell.sidebar.refresh();
    return id;
  }

  #welcome() {
    if (!this.column.firstChild) this.column.append(welcome());
  }

  /** Reads what is saved, and asks for the rest of a running turn. Events are numbered, so it can run at any time. */
  async #sync() {
    if (!this.id || this.shell.signal.aborted) return;
    let session;
    try {
      session = await json("GET", `sessions/${this.id}`);
    } catch (error) {
      return this.#fail(error);
    }
    this.shell.setTitle(session.title || "New conversation");
    this.composer.restore(session);
    for (const saved of session.turns) {
      const turn = this.#turn(saved.id, saved.message, saved === session.turns.at(-1));
      for (const event of saved.events) if (numberOf(event) > turn.seen) this.#apply(turn, event);
      // After a crash, the last event may have the number of one that was sent but never saved.
      if (saved.status !== "running") this.#apply(turn, saved.events.at(-1));
      if (!turn.view.ended)
        this.shell.socket.send({ type: "resume", session_id: this.id, after: `${turn.id}.${turn.seen}` });
    }
    this.#welcome();
  }

  #fail({ code, message }) {
    if (code === "storage_unavailable") setTimeout(() => this.#sync(), RETRY_MS);
    this.composer.complain(code === "not_found" ? "This conversation is gone. Start a new one." : message);
  }

  #receive(frame) {
    const turn = this.#turns.get(frame.turn_id);
    if (frame.type === "error") this.#fail(frame);
    // Any other is a repeat, or is ahead of a `resume` that will bring it again.
    else if (turn && numberOf(frame.event) === turn.seen + 1) {
      this.#apply(turn, frame.event);
      const { kind, text } = frame.event;
      if (["final", "cancelled", "hitl_request"].includes(kind)) this.shell.announce(text.slice(0, 2000));
    }
  }

  #turn(id, message, open) {
    if (!this.#turns.has(id)) {
      const file = async (name) =>
        (await request("GET", `sessions/${this.id}/artifacts/${id}/${escapePath(name)}`)).blob();
      const view = new TurnView(message, { markdown, file, open });
      this.#turns.set(id, { id, message, view, seen: 0, cards: new Map() });
      this.column.querySelector(".welcome")?.remove();
      this.column.append(view.element);
      if (message === this.#unconfirmed) this.composer.clear(message);
      this.#unconfirmed = null;
      this.composer.setRunning(true);
    }
    return this.#turns.get(id);
  }

  #apply(turn, event) {
    if (turn.view.ended) return;
    turn.seen = numberOf(event);
    turn.view.add(event);
    if (event.kind === "hitl_request") this.#ask(turn, event);
    else if (event.kind === "hitl_resolved") this.#dismiss(turn.cards.get(event.payload.request_id));
    else if (turn.view.ended) this.#finish(turn, event);
  }

  #ask(turn, event) {
    const card = approval(event, (reply) => {
      const args = { request_id: event.id, ...reply };
      this.#follows = true;
      return this.shell.socket.ask({ type: "command", session_id: this.id, command: "resolve_hitl", args });
    });
    turn.cards.set(event.id, turn.view.ending.appendChild(card));
    requestAnimationFrame(() => {
      if (!card.isConnected) return;
      card.scrollIntoView({ block: "nearest" });
      // The card and not its button, so that a stray key approves nothing.
      if (!this.composer.text.value) card.focus({ preventScroll: true });
    });
  }

  #dismiss(card) {
    if (card?.contains(document.activeElement)) this.composer.text.focus();
    card?.remove();
  }

  /** The controls of a finished turn go in `view.actions`; feedback on it would be added here. */
  #finish({ id, view, message }, { kind }) {
    this.composer.setRunning([...this.#turns.values()].some((turn) => !turn.view.ended));
    const reuse = h("button", { onclick: () => this.composer.reuse(message) }, "Edit and send again");
    if (kind !== "final") view.actions.append(reuse);
    else offerFeedback(view, id);
  }

  #keepToEnd(scroller) {
    let top = 0;
    scroller.onscroll = () => {
      const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
      this.#follows = atEnd || (this.#follows && scroller.scrollTop >= top);
      top = scroller.scrollTop;
    };
    // What the reader opens must stay where it is.
    scroller.onclick = ({ target }) => target.closest("summary, .cite, .more") && (this.#follows = false);
    const follow = () => this.#follows && this.#turns.size && scroller.scrollTo(0, scroller.scrollHeight);
    new ResizeObserver(follow).observe(this.column);
  }
}

// One conversation: its turns, kept in step with the server through reloads, lost connections and other tabs.
import { escapePath, json, request } from "./api.js";
import { asked, Card } from "./approval.js";
import { ChangesView } from "./changes.js";
import { Composer } from "./composer.js";
import { offerFeedback } from "./feedback.js";
import { Paging } from "./paging.js";
import { h } from "./run/dom.js";
import { TurnView } from "./run/turn.js";
import { welcome } from "./welcome.js";

const RETRY_MS = 2000;
const ENDS = ["final", "error", "cancelled"];
const whereCited = ({ path, line, end_line, host_path }) => ({ path, line, end_line, host_path });
const markdown = async (text, all) => (await json("POST", "markdown", { text, citations: all.map(whereCited) })).html;
const numberOf = (event) => +event.id.split(".").pop();

export class Conversation {
  #turns = new Map();
  #cards = new Map(); // Those that wait, by the id of their event.
  #creating = null; // The request that makes it on the server.
  #paging = new Paging(() => this.#showEarlier());
  #reads = 0;
  #gone = false;
  #unconfirmed = null; // A message that was sent, and may have arrived though no answer did.
  #follows = true; // Whether the view keeps to the end as it grows.
  #unread = null; // The last reply, which its figures and sources must not push out of sight.

  /** Without an `id`, it is made on the server when it is first needed. */
  constructor(id, shell) {
    Object.assign(this, { id, shell });
    this.composer = new Composer(this);
    this.changes = new ChangesView(this);
    this.column = h("div.column.turns");
    const scroller = h("div.scroller", this.#paging.button, this.column);
    this.element = h("div.conversation", scroller, this.changes.element, this.composer.element);
    this.#keepToEnd(scroller);
    const { socket, signal } = shell;
    const listen = (type, listener) => socket.addEventListener(type, ({ detail }) => listener(detail), { signal });
    listen("open", () => this.#sync());
    listen("frame", (frame) => frame.session_id === this.id && this.#receive(frame));
    listen("changed", (changed) => changed === this.id && this.#sync());
    listen("deleted", (deleted) => deleted === this.id && this.#forget());
    addEventListener("focus", () => this.#sync(), { signal }); // Other server processes send no notices.
    shell.setTitle(id ? "Conversation" : "New conversation");
    if (id) this.#sync();
    else this.#welcome();
  }

  /** Its route, once it exists. */
  async route() {
    while (this.#creating) await this.#creating.catch(() => {});
    if (!this.id) await this.#create(json("POST", "sessions").then(({ id }) => id));
    return `sessions/${this.id}`;
  }

  async send(fields) {
    while (this.#creating) await this.#creating.catch(() => {});
    this.#unconfirmed = fields.content;
    try {
      const started = this.shell.socket.ask({ type: "message", session_id: this.id, ...fields });
      // The message itself makes it, so that one which is refused leaves no empty conversation behind.
      if (!this.id) await this.#create(started.then(({ session_id }) => session_id));
      const { turn_id } = await started;
      if (!this.#turns.size) this.shell.setTitle(fields.content.slice(0, 80));
      this.#follows = true;
      this.#turn(turn_id, fields.content, true);
      this.shell.announce("Working.");
      this.#sync(); // Turns from elsewhere may have come before it.
    } catch (error) {
      if (error.code) this.#unconfirmed = null;
      if (["turn_running", "running_elsewhere"].includes(error.code)) this.#sync();
      if (error.code) this.shell.sidebar.refresh(); // One with only uploads so far is listed by its draft.
      throw error;
    }
  }

  cancel() {
    return this.shell.socket.ask({ type: "cancel", session_id: this.id });
  }

  /** `id` is a promise. */
  #create(id) {
    const adopt = (made) => {
      this.composer.moveDraft((this.id = made));
      if (!this.shell.signal.aborted) history.replaceState(null, "", `#c/${made}`);
      this.shell.sidebar.refresh();
    };
    return (this.#creating = id.then(adopt).finally(() => (this.#creating = null)));
  }

  #welcome() {
    if (!this.column.firstChild) this.column.append(welcome());
  }

  /** Reads what is saved, and asks for the rest of a running turn. Events are numbered, so it can run at any time. */
  async #sync() {
    if (!this.id || this.#gone || this.shell.signal.aborted) return;
    const read = ++this.#reads;
    let session;
    try {
      session = await this.#paging.latest(this.id);
    } catch (error) {
      return read === this.#reads && this.#fail(error);
    }
    if (read !== this.#reads) return; // A newer one is under way.
    this.shell.setTitle(session.title || "New conversation");
    this.composer.withdraw("unread");
    this.composer.restore(session);
    this.changes.refresh();
    if (!this.#paging.joins(session) && session.earlier_turns) this.#keepOnly(session.turns);
    this.#drawSaved(session.turns);
    this.#welcome();
  }

  /** So that there is no gap between what is drawn. */
  #keepOnly(turns) {
    for (const { id, view } of this.#turns.values()) {
      if (turns.some((kept) => kept.id === id)) continue;
      for (const card of this.#cards.keys()) if (card.startsWith(id)) this.#dismiss(card);
      view.element.remove();
      this.#turns.delete(id);
    }
  }

  /** What the reader is looking at stays in its place, also while the replies above it are drawn. */
  async #showEarlier() {
    const next = this.#turns.get(this.#paging.first);
    const page = await this.#paging.earlier(this.id).catch((error) => this.#fail(error));
    if (!page || this.#gone) return;
    const { element } = next.view;
    const top = element.getBoundingClientRect().top;
    this.#follows = false;
    this.#paging.startAt(page);
    this.#drawSaved(page.turns, next);
    const added = new Set(page.turns.map(({ id }) => id));
    for (const { id, view } of this.#turns.values()) view.element.classList.toggle("added-above", added.has(id));
    this.column.parentElement.scrollBy(0, element.getBoundingClientRect().top - top);
    Object.assign(element, { tabIndex: -1 }).focus({ preventScroll: true });
  }

  /** Each goes before the first later one that is drawn already, or else before the turn `next`. */
  #drawSaved(turns, next) {
    for (const [index, saved] of turns.entries()) {
      const isDrawn = ({ id }) => this.#turns.has(id);
      const later = !isDrawn(saved) && (turns.slice(index).find(isDrawn) ?? next);
      const turn = this.#turn(saved.id, saved.message, !next && saved === turns.at(-1), saved.created_at);
      if (later) this.#turns.get(later.id).view.element.before(turn.view.element);
      for (const event of saved.events) if (numberOf(event) > turn.seen) this.#apply(turn, event);
      // After a crash, the last event may have the number of one that was sent but never saved.
      if (saved.status !== "running") this.#apply(turn, saved.events.at(-1));
      if (!turn.view.ended)
        this.shell.socket.send({ type: "resume", session_id: this.id, after: `${turn.id}.${turn.seen}` });
    }
  }

  #fail({ code, message }) {
    if (code === "not_found") return this.#forget();
    if (code === "storage_unavailable") setTimeout(() => this.#sync(), RETRY_MS);
    this.composer.complain(message, "unread");
  }

  /** What is being typed stays in sight, to be copied. */
  #forget() {
    this.#gone = true;
    this.#reads++;
    this.#turns.clear();
    this.#cards.clear();
    this.changes.forget();
    this.column.replaceChildren();
    this.#paging.button.hidden = true;
    this.shell.setTitle("Conversation");
    this.composer.restore({ uploads: [] });
    this.#showState();
    this.composer.complain(["This conversation is gone. ", h("a", { href: "#new" }, "Start a new one")]);
  }

  #receive(frame) {
    const turn = this.#turns.get(frame.turn_id);
    if (frame.type === "error") this.#fail(frame);
    // Any other is a repeat, or is ahead of a `resume` that will bring it again.
    else if (turn && numberOf(frame.event) === turn.seen + 1) {
      this.#apply(turn, frame.event);
      const { kind, text } = frame.event;
      const said = kind === "hitl_request" ? asked(frame.event) : text;
      if (["final", "cancelled", "hitl_request"].includes(kind)) this.shell.announce(said.slice(0, 2000));
      if (turn.view.ended || frame.event.payload.code === "edited") this.changes.refresh();
      if (turn.view.ended) this.shell.sidebar.refresh(); // No notice comes if another process ran it.
    }
  }

  #turn(id, message, open, started) {
    if (!this.#turns.has(id)) {
      const file = async (name) =>
        (await request("GET", `sessions/${this.id}/artifacts/${id}/${escapePath(name)}`)).blob();
      const view = new TurnView(message, { markdown, file, open, started });
      this.#turns.set(id, { id, message, view, seen: 0 });
      this.column.querySelector(".welcome")?.remove();
      this.column.append(view.element);
      this.#unread = null;
      if (message === this.#unconfirmed) {
        this.composer.clear(message);
        this.#unconfirmed = null;
      }
      this.#showState();
    }
    return this.#turns.get(id);
  }

  #apply(turn, event) {
    if (turn.view.ended) return;
    turn.seen = numberOf(event);
    if (ENDS.includes(event.kind)) for (const id of this.#cards.keys()) if (id.startsWith(turn.id)) this.#dismiss(id);
    turn.view.add(event);
    this.changes.hear(event);
    if (event.kind === "hitl_request") this.#ask(turn, event);
    else if (event.kind === "hitl_resolved") this.#dismiss(event.payload.request_id, event.text);
    else if (turn.view.ended) this.#finish(turn, event);
  }

  #ask(turn, event) {
    const card = new Card(event, `${this.id}/${event.id}`, (reply) => {
      const args = { request_id: event.id, ...reply };
      this.#follows = true;
      return this.shell.socket.ask({ type: "command", session_id: this.id, command: "resolve_hitl", args });
    });
    const element = turn.view.ending.appendChild(card.element);
    this.#cards.set(event.id, card);
    this.#showState();
    requestAnimationFrame(() => {
      if (!element.isConnected) return;
      element.scrollIntoView({ block: "nearest" });
      // The card and not its button, so that a stray key approves nothing.
      if (!this.composer.text.value && !document.activeElement.matches("input")) element.focus({ preventScroll: true });
    });
  }

  #dismiss(id, answer) {
    const card = this.#cards.get(id);
    if (!this.#cards.delete(id)) return;
    if (card.element.contains(document.activeElement)) this.composer.text.focus();
    const unsent = card.remove(answer);
    if (unsent) this.composer.reuse(unsent);
    this.#showState();
  }

  #showState() {
    const running = [...this.#turns.values()].some((turn) => !turn.view.ended);
    const question = [...this.#cards.values()].find((card) => card.asks);
    this.composer.setRunning(running, question && ((answer) => question.reply({ approved: true, answer })));
  }

  /** The controls of a finished turn go in `view.actions`; feedback on it would be added here. */
  #finish({ id, view, message }, { kind }) {
    this.#showState();
    const reuse = h("button", { onclick: () => this.composer.reuse(message) }, "Edit and send again");
    if (kind !== "final") view.actions.append(reuse);
    else offerFeedback(view, id);
    if (kind === "final" && view.element === this.column.lastChild) this.#unread = view.prose;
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
    for (const type of ["wheel", "pointerdown", "keydown"])
      scroller.addEventListener(type, () => (this.#unread = null), { passive: true });
    const follow = () => {
      if (!this.#follows || !this.#turns.size) return;
      scroller.scrollTo(0, scroller.scrollHeight);
      if (this.#unread?.offsetHeight < scroller.clientHeight) this.#unread.scrollIntoView({ block: "nearest" });
      top = scroller.scrollTop;
    };
    new ResizeObserver(follow).observe(this.column);
  }
}

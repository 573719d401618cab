// The list of conversations with its search, and the way to the other screens.
import { json } from "./api.js";
import { period } from "./dates.js";
import { entry, titleOf } from "./entry.js";
import { fill, h, icon, notice } from "./run/dom.js";
import { signOut } from "./tabs.js";

const PAGE = 100;
const TYPING_MS = 200;

export class Sidebar {
  #pages = 1;
  #reads = 0;
  #typing;
  #drawn; // What the list shows. Drawing the same again would lose a click that has begun.

  constructor({ user, mode }) {
    this.problem = h("div");
    this.found = h("div.unseen", { "aria-live": "polite" });
    this.list = h("ul", {
      "aria-label": "Conversations",
      onkeydown: (event) => this.#move(event),
      onfocusin: ({ target }) => this.#setTabStop(target.closest("li.entry")),
    });
    this.search = h("input", {
      type: "search",
      "aria-label": "Search conversations",
      placeholder: "Search conversations",
      maxlength: 200,
      oninput: () => this.#searchSoon(),
      onkeydown: (event) => event.key === "ArrowDown" && (event.preventDefault(), this.#focus(0)),
    });
    const link = (href, name, label) => h("a.row", { href }, icon(name), label);
    // A popover at phone width, and a column otherwise.
    this.element = h(
      "nav",
      {
        id: "sidebar",
        popover: true,
        onclick: ({ target }) => target.closest("a") && this.element.togglePopover(false),
      },
      h("div.brand", h("img", { src: "static/icon.svg", alt: "", width: 22, height: 22 }), "fleet-rlm"),
      link("#new", "plus", "New conversation"),
      this.search,
      this.found,
      this.problem,
      this.list,
      link("#volume", "folder", "Volume"),
      link("#settings", "settings", "Settings"),
      mode === "shared" && h("div.who", h("span.title", user), h("button.quiet", { onclick: signOut }, "Sign out")),
    );
  }

  async refresh() {
    const [read, q] = [++this.#reads, this.search.value.trim()];
    const page = (_, index) => json("GET", `sessions?${new URLSearchParams({ limit: PAGE, offset: index * PAGE, q })}`);
    try {
      const pages = (await Promise.all(Array.from({ length: this.#pages }, page))).map(({ sessions }) => sessions);
      if (read !== this.#reads) return;
      fill(this.problem);
      // One that moved between two reads is on both pages.
      const sessions = new Map(pages.flat().map((session) => [session.id, session]));
      this.#show([...sessions.values()], pages.at(-1).length === PAGE, q);
    } catch (error) {
      if (read === this.#reads) this.complain(error);
    }
  }

  /** Marks the screen that is open. */
  draw() {
    for (const link of this.element.querySelectorAll("a"))
      link.ariaCurrent = link.hash === (location.hash || "#new") ? "page" : null;
    const find = (state) => this.list.querySelector(`.entry${state}`);
    this.#setTabStop(find(":focus-within") ?? find(":has([aria-current])") ?? this.#entries[0]);
  }

  complain(error) {
    this.#reads++; // A read that is under way would take the message away.
    fill(this.problem, notice("bad", error.message));
  }

  get #entries() {
    return [...this.list.querySelectorAll(".entry")];
  }

  #searchSoon() {
    clearTimeout(this.#typing);
    this.#typing = setTimeout(async () => {
      this.#pages = 1;
      await this.refresh();
      this.list.scrollTop = 0;
    }, TYPING_MS);
  }

  #show(sessions, hasMore, query) {
    const state = JSON.stringify([sessions, sessions.map(titleOf), hasMore, query, new Date().toDateString()]);
    if (state === this.#drawn || this.list.querySelector("input")) return; // The end of a rename refreshes.
    this.#drawn = state;
    const rows = [];
    for (const [name, group] of Map.groupBy(sessions, ({ updated_at }) => period(new Date(updated_at))))
      rows.push(h("li.label", name), ...group.map((session) => entry(session, this)));
    if (!sessions.length) rows.push(h("li.note", query ? "Nothing found." : "None yet."));
    const more = h("button.quiet", { onclick: () => (this.#pages++, this.refresh()) }, "Show older");
    this.#keepingFocus(() => fill(this.list, rows, hasMore && h("li", more)));
    fill(this.found, query && `${sessions.length}${hasMore ? " or more" : ""} found`);
    this.draw();
  }

  /** On the same control; or else on the conversation that now stands in its place. */
  #keepingFocus(redraw) {
    const [control, before] = [document.activeElement, this.#entries];
    const row = this.list.contains(control) && control.closest("li");
    redraw();
    if (!row) return;
    const same = this.#entries.find(({ dataset }) => dataset.id === row.dataset.id);
    if (same) same.children[[...row.children].indexOf(control)].focus({ preventScroll: true });
    else this.#focus(before.includes(row) ? before.indexOf(row) : before.length);
  }

  #focus(index) {
    const entries = this.#entries;
    (entries[Math.min(index, entries.length - 1)]?.querySelector("a") ?? this.search).focus();
  }

  /** Tab passes through one conversation of the hundreds, and the arrow keys choose which. */
  #setTabStop(chosen) {
    if (!chosen) return;
    for (const control of this.list.querySelectorAll(".entry :is(a, button)"))
      control.tabIndex = chosen.contains(control) ? 0 : -1;
  }

  #move(event) {
    const index = this.#entries.indexOf(event.target.closest("li"));
    const next = { ArrowUp: index - 1, ArrowDown: index + 1, Home: 0, End: Infinity }[event.key];
    if (index < 0 || next === undefined || event.target.matches("input")) return;
    event.preventDefault();
    this.#focus(next);
  }
}

// The list of conversations, and the way to the other screens.
import { json, request } from "./api.js";
import { fill, h, icon, iconButton, notice } from "./run/dom.js";

const PAGE = 100;

export class Sidebar {
  #sessions = null;
  #pages = 1;
  #reads = 0;

  constructor({ user, mode }) {
    [this.list, this.problem] = [h("ul", { "aria-label": "Conversations" }), h("div")];
    const link = (href, name, label) => h("a.row", { href }, icon(name), label);
    const signOut = () => (sessionStorage.clear(), location.reload());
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
      h("div.label", "Conversations"),
      this.problem,
      this.list,
      link("#volume", "folder", "Volume"),
      link("#settings", "settings", "Settings"),
      mode === "shared" && h("div.who", h("span.title", user), h("button.quiet", { onclick: signOut }, "Sign out")),
    );
  }

  async refresh() {
    const read = ++this.#reads;
    const page = (_, index) => json("GET", `sessions?limit=${PAGE}&offset=${index * PAGE}`);
    try {
      const pages = await Promise.all(Array.from({ length: this.#pages }, page));
      if (read !== this.#reads) return;
      this.#sessions = pages.flatMap(({ sessions }) => sessions);
      fill(this.problem);
      this.draw();
    } catch (error) {
      fill(this.problem, notice("bad", error.message));
    }
  }

  draw() {
    const focused = this.list.contains(document.activeElement) && document.activeElement.hash;
    const more = h("button.quiet", { onclick: () => (this.#pages++, this.refresh()) }, "Show older");
    const rows = this.#sessions?.map((session) => this.#row(session));
    if (rows)
      fill(
        this.list,
        rows.length ? rows : h("li.note", "None yet."),
        rows.length === this.#pages * PAGE && h("li", more),
      );
    for (const link of this.element.querySelectorAll("a")) {
      link.ariaCurrent = link.hash === (location.hash || "#new") ? "page" : null;
      if (link.hash === focused) link.focus();
    }
  }

  #row({ id, title }) {
    title ||= "Untitled";
    const remove = iconButton("trash", `Delete ${title}`, async () => {
      if (!confirm(`Delete "${title}", with its uploads and files? This cannot be undone.`)) return;
      try {
        await request("DELETE", `sessions/${id}`);
      } catch (error) {
        if (error.code !== "not_found") return fill(this.problem, notice("bad", error.message));
      }
      sessionStorage.removeItem(`draft:${id}`);
      if (location.hash === `#c/${id}`) location.replace("#new");
      else this.element.querySelector("a").focus();
      this.refresh();
    });
    return h("li", h("a.row", { href: `#c/${id}`, title }, h("span.title", title)), remove);
  }
}

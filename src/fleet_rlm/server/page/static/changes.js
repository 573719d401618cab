// What the agent changed in its copy of the user's files: a line above the composer, and the view that it opens.
import { json, request } from "./api.js";
import { diffView } from "./diff.js";
import { fill, h, icon, iconButton, notice } from "./run/dom.js";
import { save } from "./run/files.js";
import { count, fileSize } from "./run/format.js";

const OPEN_FILES = 10;
const OPEN_BYTES = 4000; // A longer file that is new or deleted would push the edits out of sight.
const MODES = { file: "plain file", executable: "executable", link: "link" };

export class ChangesView {
  #sets = new Map(); // The element of each, by its id. One that has not changed stays as the reader left it.
  #leftOut = new Set();
  #reads = 0;

  constructor(conversation) {
    this.conversation = conversation;
    [this.outcome, this.warnings, this.list] = [h("div", { role: "status" }), h("div.stack"), h("div.stack.wide")];
    this.title = h("h2", { tabindex: -1, autofocus: true }, "Changes");
    const close = iconButton("close", "Close", () => this.dialog.close());
    const body = h("div.scroller", h("div.stack", this.outcome, this.warnings, this.list));
    this.dialog = h("dialog.changes", { "aria-label": "Changes" }, h("header.bar", this.title, close), body);
    this.dialog.onclose = () => (fill(this.outcome), this.opener.hidden && conversation.composer.text.focus());
    const open = () => (this.dialog.showModal(), this.refresh());
    this.opener = h("button.chip", { hidden: true, onclick: open, "aria-haspopup": "dialog" });
    this.element = h("div.column.unapplied", this.opener, this.dialog);
  }

  get #route() {
    return `sessions/${this.conversation.id}/changes`;
  }

  /** A turn's warning that some edit is in no patch belongs beside the patch too. */
  hear({ text, payload }) {
    if (payload.code !== "edits_left_out") return;
    this.#leftOut.add(text);
    fill(this.warnings, [...this.#leftOut].map((warning) => notice("warn", warning)));
  }

  async refresh() {
    const read = ++this.#reads;
    try {
      const { sets } = await json("GET", this.#route);
      if (read === this.#reads) this.#draw(sets);
    } catch (error) {
      if (this.dialog.open) fill(this.outcome, notice("bad", error.message));
    }
  }

  forget() {
    this.#reads++;
    this.dialog.close();
    this.#draw([]);
  }

  #draw(sets) {
    const files = sets.reduce((sum, set) => sum + set.files.length, 0);
    this.opener.hidden = !files;
    fill(this.opener, icon("pencil"), h("strong", "Changes"), h("span.muted", `${count(files, "file")}, not applied`));
    const isSame = sets.map(({ id }) => id).join() === [...this.#sets.keys()].join();
    if (!this.dialog.open || (isSame && this.list.firstChild)) return; // Diffs are fetched only to be read.
    this.#sets = new Map(sets.map((set) => [set.id, this.#sets.get(set.id) ?? this.#section(set)]));
    fill(this.list, files ? [...this.#sets.values()] : h("p.muted", "No changes are waiting."));
    if (!this.dialog.contains(document.activeElement)) this.title.focus();
  }

  #section(set) {
    const [route, conflicts] = [`${this.#route}/${set.id}`, h("div.stack", { tabindex: -1 })];
    const apply = async (prefer) => {
      try {
        await json("POST", `${route}/apply`, { prefer });
      } catch (error) {
        if (!error.conflicts) throw error;
        return fill(conflicts, this.#conflicts(error.conflicts, apply, () => fill(conflicts))).focus();
      }
      const kept = prefer === "user" ? " Where they clashed, your version was kept." : "";
      fill(this.outcome, h("p.good", `Applied to ${set.applies_to}. Nothing was committed.${kept}`));
      await this.refresh();
    };
    const patch = `${set.name}.patch`;
    const lead = set.applies_to
      ? ["Apply merges these into ", h("code", set.applies_to), ". Until then, your files stay as they are."]
      : [`${set.cannot_apply} Download a file, or the patch for `, h("code", "git apply"), "."];
    const buttons = h(
      "div.buttons",
      h("h3", set.name),
      this.#button("button", [icon("download"), "Download patch"], () => this.#download(`${route}/patch`, patch)),
      set.applies_to && this.#button("button.primary", "Apply", () => apply(null)),
    );
    const files = set.files.map((file, index) => this.#file(file, `${route}/files/${index}`, index < OPEN_FILES));
    return h("section.stack", { "aria-label": set.name }, buttons, h("p.note", lead), conflicts, h("div", files));
  }

  #file({ path, before, after }, route, isEarly) {
    const [tone, status] = !before ? ["found", "New"] : after ? ["plain", "Changed"] : ["bad", "Deleted"];
    const versions = [before, after].filter(Boolean);
    const modes = [...new Set(versions.map(({ mode }) => MODES[mode]))].join(" → ");
    const sizes = [...new Set(versions.map(({ size_bytes }) => fileSize(size_bytes)))].join(" → ");
    const facts = h("span.size", modes === MODES.file ? sizes : `${modes} · ${sizes}`);
    const summary = h("summary", icon("chevron"), h("span.title", path), h(`span.flag.${tone}`, status), facts);
    const download = () => this.#download(route, path);
    const saver = after && after.mode !== "link" && this.#button("button.quiet.more", "Download this file", download);
    const open = isEarly && (versions.length > 1 || versions[0].size_bytes <= OPEN_BYTES);
    const inside = h("div.inside");
    const ontoggle = async ({ target }) => {
      if (!target.open) return fill(inside);
      fill(inside, h("p.note", h("span.spinner"), "Loading"));
      fill(inside, await json("GET", `${route}/diff`).then(diffView, ({ message }) => notice("bad", message)), saver);
    };
    return h("details.node.source", { open, ontoggle }, summary, inside);
  }

  #conflicts(conflicts, apply, dismiss) {
    const canChoose = conflicts.every(({ is_clash }) => is_clash);
    const next = canChoose
      ? "Choose whose version wins where they clash; the rest is merged. Or edit the files, and apply again."
      : "Have the agent change this, or download the patch.";
    const entry = ({ path, why, yours }) =>
      h("div", h("p", h("code", path), `: ${why}.`), yours && [h("div.label", "Your own edit"), diffView(yours)]);
    const choices = [
      this.#button("button", "Apply, keeping mine", () => apply("user")),
      this.#button("button", "Apply, overwriting mine", () => apply("agent")),
    ];
    const cancel = h("button.quiet", { onclick: () => (dismiss(), this.title.focus()) }, "Cancel");
    const head = notice("warn", h("strong", "Nothing was applied. "), next);
    const parts = [head, conflicts.map(entry), h("div.buttons", canChoose && choices, cancel)];
    return h("div.card.stack", { role: "group", "aria-label": "Conflicts" }, parts);
  }

  async #download(route, name) {
    save(await (await request("GET", route)).blob(), name);
  }

  /** One action at a time. Its failure is shown at the top. */
  #button(tag, label, act) {
    const onclick = async () => {
      if (this.list.ariaBusy) return;
      this.list.ariaBusy = true;
      fill(this.outcome);
      try {
        await act();
      } catch (error) {
        fill(this.outcome, notice("bad", error.message)).scrollIntoView({ block: "nearest" });
        this.refresh();
      }
      this.list.ariaBusy = null;
    };
    return h(tag, { onclick }, label);
  }
}

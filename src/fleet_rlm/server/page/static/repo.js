// A conversation's repo: naming it, which commit is in use, and fetching it again.
import { json } from "./api.js";
import { fill, h, icon, notice } from "./run/dom.js";
import { inPlainWords } from "./run/words.js";

const REMOTE_REPO = /^(?!file:|[a-z]:[\\/])[^/\\]+:/i;

function offer({ roots, mode }) {
  const listed = roots.flatMap((root, index) => [index > 0 && ", ", h("code", root)]);
  const offered = roots.length ? ["A local repo must be in ", listed, ". For another, "] : "For a local repo, ";
  const start = mode === "local" ? "start the server with " : "ask whoever runs the server to start it with ";
  return [offered, start, h("code", "--root DIR"), "."];
}

export class Repo {
  #edited; // The saved address has lost its credentials, so it is not sent back.
  #saved = {};
  #offer = null;

  /** `draft` is what `fields` gave earlier. */
  constructor(conversation, draft) {
    this.conversation = conversation;
    const oninput = () => ((this.#edited = true), fill(this.outcome), this.#draw());
    const input = (label, placeholder) =>
      h("input", { "aria-label": label, placeholder, oninput, spellcheck: "false" });
    [this.url, this.ref] = [input("Repo URL or path", "Repo URL or path"), input("Branch, tag or commit", "Branch")];
    [this.help, this.commit, this.outcome] = [h("p.note"), h("span.note"), h("div.outcome", { role: "status" })];
    const refresh = h("button.quiet", { type: "button", onclick: () => this.#refresh(refresh) }, "Refresh");
    this.inUse = h("div.buttons", this.commit, refresh, this.outcome);
    this.element = h("div.repo", this.url, this.ref, this.help, this.inUse);
    this.button = h("button.quiet", { type: "button", onclick: () => this.#toggle() }, icon("repo"), "Repo");
    this.#edited = Boolean(draft);
    this.#set(draft ?? {});
  }

  /** For a message, if they were edited. A branch means nothing without a repo. */
  get fields() {
    const repo_url = this.url.value.trim();
    return this.#edited ? { repo_url, repo_ref: repo_url && this.ref.value.trim() } : null;
  }

  /** From the conversation as the server has it. */
  restore(session) {
    if (session.repo_commit !== this.#saved.repo_commit) fill(this.outcome);
    this.#saved = session;
    if (this.#isSaved) this.#edited = false;
    else if (!this.#edited) this.#set(session);
    this.#draw();
  }

  get #isSaved() {
    const url = this.url.value.trim();
    return url === (this.#saved.repo_url ?? "") && (!url || this.ref.value.trim() === (this.#saved.repo_ref ?? ""));
  }

  #set({ repo_url, repo_ref }) {
    [this.url.value, this.ref.value] = [repo_url ?? "", repo_ref ?? ""];
    this.#show(Boolean(repo_url));
  }

  /** A repo that will be used stays in sight. */
  #toggle() {
    this.#show(this.element.hidden || Boolean(this.url.value));
    this.url.focus();
  }

  #show(shown) {
    [this.button.ariaExpanded, this.element.hidden] = [shown, !shown];
    this.#draw();
  }

  #draw() {
    const { repo_url, repo_commit } = this.#saved;
    this.inUse.hidden = !(repo_url && repo_commit && this.#isSaved);
    fill(this.commit, "At commit ", h("code", { title: repo_commit }, repo_commit?.slice(0, 8)));
    this.help.hidden = !this.inUse.hidden || REMOTE_REPO.test(this.url.value.trim());
    if (this.element.hidden || this.help.hidden) return;
    this.#offer ??= json("GET", "runtime/roots").then(
      (found) => fill(this.help, offer(found)),
      () => (this.#offer = null),
    );
  }

  async #refresh(button) {
    if (button.ariaBusy === "true") return;
    button.ariaBusy = true;
    fill(this.outcome, h("span.spinner", { role: "img", "aria-label": "Fetching" }));
    try {
      const before = this.#saved.repo_commit;
      const { commit, warnings } = await json("POST", `${await this.conversation.route()}/repo/refresh`);
      this.restore({ ...this.#saved, repo_commit: commit });
      const said = commit === before ? "That is the latest commit." : "Updated.";
      fill(
        this.outcome,
        h("span.note", said),
        warnings.map((warning) => notice("warn", inPlainWords(warning))),
      );
    } catch (error) {
      fill(this.outcome, notice("bad", inPlainWords(error.message)));
    }
    button.ariaBusy = false;
  }
}

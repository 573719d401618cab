// Writing a message, with its mode, repo and uploads. What is typed is kept until the server has taken it.
import { fill, h, icon, notice } from "./run/dom.js";
import { Uploads } from "./uploads.js";

const MODES = { auto: "Auto", tools_only: "Tools only", rlm_only: "RLM only" };
const MODE_HELP = "Auto: tools, and child RLMs for large jobs. Tools only: no child RLMs. RLM only: straight to code.";
const noModel = () => [
  "No model is set up yet. Your message is kept. ",
  h("a", { href: "#settings" }, "Open Settings"),
];

export class Composer {
  #repoEdited = false; // The saved address has lost its credentials, so it is not sent back.
  #sending = false;

  constructor(conversation) {
    this.conversation = conversation;
    this.key = `draft:${conversation.id ?? "new"}`;
    const onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing || !matchMedia("(pointer: fine)").matches)
        return;
      event.preventDefault();
      this.#submit();
    };
    const oninput = () => (this.#repoEdited = true);
    const input = (label, placeholder) =>
      h("input", { "aria-label": label, placeholder, oninput, spellcheck: "false" });
    this.text = h("textarea", {
      "aria-label": "Message",
      placeholder: "Ask about your files, repo or data",
      rows: 2,
      onkeydown,
    });
    this.mode = h(
      "select",
      { "aria-label": "Mode", title: MODE_HELP },
      Object.entries(MODES).map(([value, label]) => h("option", { value }, label)),
    );
    [this.url, this.ref] = [input("Repo URL or path", "Repo URL or path"), input("Branch, tag or commit", "Branch")];
    this.repo = h("div.repo", this.url, this.ref);
    this.repoButton = h("button.quiet", { type: "button", onclick: () => this.#toggleRepo() }, icon("repo"), "Repo");
    this.sendButton = h("button.primary.square", { "aria-label": "Send", title: "Send" }, icon("send"));
    this.stopButton = h("button", { type: "button", hidden: true, onclick: () => this.#stop() }, icon("stop"), "Stop");
    [this.problem, this.uploads] = [h("div.problem"), new Uploads(this)];
    const tools = h("div.tools", this.uploads.buttons, this.repoButton, this.mode, this.stopButton, this.sendButton);
    const onsubmit = (event) => (event.preventDefault(), this.#submit());
    const form = h(
      "form.composer",
      { onsubmit, oninput: () => this.#saveDraft() },
      this.uploads.element,
      this.text,
      this.repo,
      tools,
    );
    this.element = h("div.column.dock", this.problem, form);

    const draft = JSON.parse(sessionStorage.getItem(this.key)) ?? {};
    [this.text.value, this.mode.value, this.#repoEdited] = [
      draft.text ?? "",
      draft.mode ?? "auto",
      Boolean(draft.repo),
    ];
    this.#setRepo(draft.repo ?? {});
  }

  /** From the conversation as the server has it. */
  restore(session) {
    fill(this.problem);
    if (!this.#repoEdited) this.#setRepo(session);
    this.uploads.restore(session.uploads);
  }

  moveDraft(id) {
    sessionStorage.removeItem(this.key);
    this.key = `draft:${id}`;
    this.#saveDraft();
  }

  /** The server has this message. What was typed since stays. */
  clear(sent) {
    const typed = this.text.value.trimStart();
    if (typed.startsWith(sent)) this.text.value = typed.slice(sent.length).trimStart();
    this.#saveDraft();
  }

  reuse(message) {
    this.text.value = [message, this.text.value].filter(Boolean).join("\n\n");
    this.text.focus();
    this.#saveDraft();
  }

  setRunning(running) {
    const hadFocus = [this.sendButton, this.stopButton].includes(document.activeElement);
    [this.sendButton.hidden, this.stopButton.hidden] = [running, !running];
    if (hadFocus) (running ? this.stopButton : this.sendButton).focus();
    if (!running) this.problem.querySelector(".warn")?.remove();
  }

  complain(message) {
    fill(this.problem, notice("bad", message));
  }

  takeDrops(area) {
    this.uploads.takeDrops(area);
  }

  get #repoFields() {
    return this.#repoEdited ? { repo_url: this.url.value.trim(), repo_ref: this.ref.value.trim() } : null;
  }

  #setRepo({ repo_url, repo_ref }) {
    [this.url.value, this.ref.value] = [repo_url ?? "", repo_ref ?? ""];
    this.repoButton.ariaExpanded = !(this.repo.hidden = !repo_url);
  }

  /** A repo that will be used stays in sight. */
  #toggleRepo() {
    this.repoButton.ariaExpanded = !(this.repo.hidden = !this.repo.hidden && !this.url.value);
    this.url.focus();
  }

  #saveDraft() {
    try {
      sessionStorage.setItem(
        this.key,
        JSON.stringify({ text: this.text.value, mode: this.mode.value, repo: this.#repoFields }),
      );
    } catch {} // Too large to store; it is still in the field.
  }

  async #submit() {
    const content = this.text.value.trim();
    if (!content || this.#sending) return;
    if (this.sendButton.hidden)
      return fill(this.problem, notice("warn", "A turn is running. Wait for it, or stop it."));
    this.#sending = this.sendButton.ariaBusy = true;
    fill(this.problem);
    try {
      // A message about a file that did not arrive is held back.
      if (await this.uploads.arrived()) {
        await this.conversation.send({ content, execution_mode: this.mode.value, ...this.#repoFields });
      }
    } catch (error) {
      this.complain(error.code === "not_configured" ? noModel() : error.message);
    }
    this.#sending = this.sendButton.ariaBusy = false;
  }

  #stop() {
    this.conversation.cancel().catch((error) => error.code === "not_running" || this.complain(error.message));
  }
}

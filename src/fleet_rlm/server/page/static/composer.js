// Writing a message, with its mode, repo and uploads. What is typed is kept until the server has taken it.
import { json, request } from "./api.js";
import { fill, h, icon, iconButton, notice } from "./run/dom.js";
import { fileSize } from "./run/format.js";

const MODES = { auto: "Auto", tools_only: "Tools only", rlm_only: "RLM only" };
const MODE_HELP = "Auto: tools, and child RLMs for large jobs. Tools only: no child RLMs. RLM only: straight to code.";
const noModel = () => [
  "No model is set up yet. Your message is kept. ",
  h("a", { href: "#settings" }, "Open Settings"),
];

export class Composer {
  #chips = new Map();
  #uploading = new Set();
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
    this.picker = h("input", {
      type: "file",
      multiple: true,
      hidden: true,
      onchange: () => this.#upload(this.picker.files),
    });
    this.sendButton = h("button.primary.square", { "aria-label": "Send", title: "Send" }, icon("send"));
    this.stopButton = h("button", { type: "button", hidden: true, onclick: () => this.#stop() }, icon("stop"), "Stop");
    [this.problem, this.uploads] = [h("div.problem"), h("div.uploads")];
    const attach = h("button.quiet", { type: "button", onclick: () => this.picker.click() }, icon("plus"), "Files");
    const tools = h("div.tools", attach, this.picker, this.repoButton, this.mode, this.stopButton, this.sendButton);
    const onsubmit = (event) => (event.preventDefault(), this.#submit());
    const form = h(
      "form.composer",
      { onsubmit, oninput: () => this.#saveDraft() },
      this.uploads,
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
    for (const upload of session.uploads) this.#addUpload(upload);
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
    area.ondragover =
      area.ondragleave =
      area.ondrop =
        (event) => {
          if (!event.dataTransfer.types.includes("Files")) return;
          event.preventDefault();
          area.classList.toggle("dropping", event.type === "dragover");
          if (event.type === "drop") this.#upload(event.dataTransfer.files);
        };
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
      if ((await Promise.all(this.#uploading)).every(Boolean)) {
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

  #upload(files) {
    fill(this.problem);
    for (const file of files) {
      const waiting = this.uploads.appendChild(
        h("span.chip", h("span.spinner", { role: "img", "aria-label": "Uploading" }), file.name),
      );
      const upload = this.#uploadRoute(file.name)
        .then(async (route) => (this.#addUpload(await json("PUT", route, file)), true))
        .catch((error) => void this.problem.append(notice("bad", `${file.name} was not uploaded. ${error.message}`)))
        .finally(() => (waiting.remove(), this.#uploading.delete(upload)));
      this.#uploading.add(upload);
    }
    this.picker.value = "";
  }

  async #uploadRoute(name) {
    return `${await this.conversation.route()}/uploads/${encodeURIComponent(name)}`;
  }

  #addUpload({ name, size_bytes }) {
    const remove = async () => {
      try {
        await request("DELETE", await this.#uploadRoute(name));
        chip.remove();
        this.text.focus();
      } catch (error) {
        this.complain(error.message);
      }
    };
    const chip = h(
      "span.chip",
      icon("file"),
      name,
      h("span.muted", fileSize(size_bytes)),
      iconButton("close", `Remove ${name}`, remove),
    );
    this.#chips.get(name)?.remove();
    this.#chips.set(name, this.uploads.appendChild(chip));
  }
}

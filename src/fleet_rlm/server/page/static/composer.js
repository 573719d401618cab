// Writing a message, with its mode, repo and uploads. What is typed is kept until the server has taken it.
import { dropDraft, readDraft, saveDraft } from "./drafts.js";
import { settle } from "./presses.js";
import { Repo } from "./repo.js";
import { fill, h, icon, notice } from "./run/dom.js";
import { inPlainWords } from "./run/words.js";
import { Uploads } from "./uploads.js";

const MODES = { auto: "Auto", tools_only: "Tools only", rlm_only: "RLM only" };
const MODE_HELP = "Auto: tools, and child RLMs for large jobs. Tools only: no child RLMs. RLM only: straight to code.";
const PLACEHOLDER = "Ask about your files, repo or data";
const noModel = () => [
  "No model is set up yet. Your message stays here. ",
  h("a", { href: "#settings" }, "Open Settings"),
];

export class Composer {
  #sending = false;
  #running = false;
  #answer = null; // While the agent waits for one, what is sent goes here.
  #offered = null; // What `reuse` put in the field.
  #aside = []; // The drafts that it took the place of.

  constructor(conversation) {
    this.conversation = conversation;
    this.key = conversation.id ?? "new";
    const onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing || !matchMedia("(pointer: fine)").matches)
        return;
      event.preventDefault();
      this.#submit();
    };
    this.text = h("textarea", {
      "aria-label": "Message",
      placeholder: PLACEHOLDER,
      rows: 2,
      onkeydown,
    });
    this.mode = h(
      "select",
      { "aria-label": "Mode", title: MODE_HELP },
      Object.entries(MODES).map(([value, label]) => h("option", { value }, label)),
    );
    const draft = readDraft(this.key);
    this.repo = new Repo(conversation, draft.repo);
    this.sendButton = h("button.primary.square", { "aria-label": "Send", title: "Send" }, icon("send"));
    this.stopButton = h("button", { type: "button", hidden: true, onclick: () => this.#stop() }, icon("stop"), "Stop");
    [this.problem, this.uploads] = [h("div.problem"), new Uploads(this)];
    const tools = h("div.tools", this.uploads.buttons, this.repo.button, this.mode, this.stopButton, this.sendButton);
    const onsubmit = (event) => (event.preventDefault(), this.#submit());
    const form = h(
      "form.composer",
      { onsubmit, oninput: () => this.#saveDraft(), autocomplete: "off" },
      this.uploads.element,
      this.text,
      this.repo.element,
      tools,
    );
    this.element = h("div.column.dock", this.problem, form);

    this.#aside = draft.aside ?? [];
    [this.text.value, this.mode.value] = [draft.text ?? "", draft.mode ?? "auto"];
  }

  /** From the conversation as the server has it. */
  restore(session) {
    this.repo.restore(session);
    this.uploads.restore(session.uploads);
  }

  moveDraft(id) {
    dropDraft(this.key);
    this.key = id;
    this.#saveDraft();
  }

  /** The server has this message. What was typed since stays. */
  clear(sent) {
    const typed = this.text.value.trimStart();
    if (typed.startsWith(sent)) this.text.value = typed.slice(sent.length).trimStart();
    this.text.value ||= this.#aside.pop() ?? "";
    this.withdraw("aside");
    this.#saveDraft();
  }

  /** Puts a message in the field. A draft that was there comes back once it is sent. */
  reuse(message) {
    const typed = this.text.value;
    if (typed.trim() && typed !== message && typed !== this.#offered) {
      this.#aside.push(typed);
      this.#tell("warn", "What you were writing comes back when you have sent this.", "aside");
    }
    this.text.value = this.#offered = message;
    this.text.focus();
    this.#saveDraft();
  }

  /** `answer(text)`, a promise, is given while the turn waits for the answer to a question. */
  setRunning(running, answer = null) {
    const focused = [this.sendButton, this.stopButton].find((button) => button === document.activeElement);
    const [comes, goes] = running ? [this.stopButton, this.sendButton] : [this.sendButton, this.stopButton];
    const takesPlace = running !== this.#running || (this.#answer && !answer);
    if (takesPlace && (running || focused)) settle(comes);
    [this.#running, this.#answer] = [running, answer];
    [comes.hidden, goes.hidden] = [false, !answer];
    this.mode.style.visibility = answer ? "hidden" : ""; // A phone has no room for it beside both buttons.
    this.text.placeholder = answer ? "Answer the agent's question" : PLACEHOLDER;
    if (focused?.hidden) comes.focus();
    if (!running || answer) this.withdraw("turn_running", "running_elsewhere");
  }

  /** One with a `code` can be withdrawn. */
  complain(message, code) {
    this.#tell("bad", message, code);
  }

  withdraw(...codes) {
    for (const told of [...this.problem.children]) if (codes.includes(told.dataset.code)) told.remove();
  }

  #tell(tone, message, code = "") {
    fill(this.problem, notice(tone, message)).firstChild.dataset.code = code;
  }

  #saveDraft() {
    saveDraft(this.key, { text: this.text.value, aside: this.#aside, mode: this.mode.value, repo: this.repo.fields });
  }

  async #submit() {
    const content = this.text.value.trim();
    if (!content || this.#sending) return;
    if (this.#running && !this.#answer)
      return this.#tell("warn", "A turn is running. Wait for it, or stop it.", "turn_running");
    this.#sending = this.sendButton.ariaBusy = true;
    fill(this.problem);
    try {
      if (this.#answer) {
        await this.#answer(content);
        this.clear(content);
      } else if (await this.uploads.arrived()) {
        // A message about a file that did not arrive is held back.
        await this.conversation.send({ content, execution_mode: this.mode.value, ...this.repo.fields });
      }
    } catch (error) {
      this.complain(error.code === "not_configured" ? noModel() : inPlainWords(error.message), error.code);
    }
    this.#sending = this.sendButton.ariaBusy = false;
  }

  #stop() {
    this.conversation.cancel().catch((error) => error.code === "not_running" || this.complain(error.message, error.code));
  }
}

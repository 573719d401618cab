// An approval or a question that a turn waits for.
import { dropDraft, readDraft, saveDraft } from "./drafts.js";
import { settle } from "./presses.js";
import { fields } from "./run/blocks.js";
import { fill, h, notice } from "./run/dom.js";
import { asText, visible } from "./run/format.js";
import { toolAction } from "./run/words.js";

export const asked = ({ text, payload }) => (payload.tool ? `${toolAction(payload.tool)}?` : text);

export class Card {
  #sending = false;

  /** `reply({approved, answer})` is a promise. What is typed is kept as the draft of this `key`. */
  constructor({ text, payload, timestamp }, key, reply) {
    const asks = payload.type === "question";
    Object.assign(this, { asks, key, reply, problem: h("div") });
    const oninput = () => saveDraft(key, { text: this.answer.value });
    this.answer = h("input", { required: asks, autocomplete: "off", value: readDraft(key).text, oninput });
    // Enter in the field answers a question, but never approves.
    const onsubmit = (event) => (event.preventDefault(), asks && this.#send(true));
    const deadline = new Date(Date.parse(timestamp) + 1000 * payload.timeout_seconds);
    const heading = asks ? "The agent has a question" : "Approval needed";
    this.element = h(
      "form.approval.stack",
      { onsubmit, tabindex: -1, "aria-label": heading },
      h("div", h("div.label", heading), h("h3.verbatim", visible(asked({ text, payload })))),
      fields(payload.args, asText),
      h("label.field", asks ? "Your answer" : "If you deny it, say why (optional)", this.answer),
      this.problem,
      h(
        "div.buttons",
        asks
          ? h("button.primary", "Answer")
          : settle(h("button.primary", { type: "button", onclick: () => this.#send(true) }, "Approve")),
        settle(h("button", { type: "button", onclick: () => this.#send(false) }, asks ? "Skip" : "Deny")),
        h("span.note", `No reply by ${deadline.toLocaleTimeString([], { timeStyle: "short" })} is a no.`),
      ),
    );
  }

  /** Gives an answer that was typed and is not the one that was `taken`. */
  remove(taken) {
    this.element.remove();
    dropDraft(this.key);
    return this.asks && !this.#sending && this.answer.value !== taken ? this.answer.value : "";
  }

  #send(approved) {
    if (this.#sending) return;
    this.#sending = true;
    this.reply({ approved, answer: this.answer.value }).catch((error) => {
      this.#sending = false;
      fill(this.problem, notice("bad", error.message));
    });
  }
}

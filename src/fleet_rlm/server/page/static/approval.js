// An approval or a question that a turn waits for.
import { fields } from "./run/blocks.js";
import { fill, h, notice } from "./run/dom.js";
import { asText, visible } from "./run/format.js";

/** `reply({approved, answer})` is a promise. */
export function approval({ text, payload, timestamp }, reply) {
  const asks = payload.type === "question";
  const [answer, problem] = [h("input", { required: asks, autocomplete: "off" }), h("div")];
  const send = (approved) =>
    reply({ approved, answer: answer.value }).catch((error) => fill(problem, notice("bad", error.message)));
  // Enter in the field answers a question, but never approves.
  const onsubmit = (event) => (event.preventDefault(), asks && send(true));
  const deadline = new Date(Date.parse(timestamp) + 1000 * payload.timeout_seconds);
  const heading = asks ? "The agent has a question" : "Approval needed";
  return h(
    "form.approval.stack",
    { onsubmit, tabindex: -1, "aria-label": heading },
    h("div", h("div.label", heading), h("h3.verbatim", visible(text))),
    fields(payload.args, asText),
    h("label.field", asks ? "Your answer" : "If you deny it, say why (optional)", answer),
    problem,
    h(
      "div.buttons",
      asks
        ? h("button.primary", "Answer")
        : h("button.primary", { type: "button", onclick: () => send(true) }, "Approve"),
      h("button", { type: "button", onclick: () => send(false) }, asks ? "Skip" : "Deny"),
      h("span.note", `No reply by ${deadline.toLocaleTimeString([], { timeStyle: "short" })} is a no.`),
    ),
  );
}

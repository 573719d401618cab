// Thumbs on a finished turn, if the server keeps traces in MLflow.
import { json } from "./api.js";
import { fill, h, iconButton, notice } from "./run/dom.js";

let tracing = null;

export async function offerFeedback(view, run_id) {
  const status = await (tracing ??= json("GET", "traces/status").catch(() => (tracing = null)));
  if (!status?.enabled) return;
  const [comment, expected] = [0, 1].map(() => h("input", { autocomplete: "off", maxlength: 20000 }));
  const [details, outcome] = [h("div"), h("div", { role: "status" })];
  const form = h(
    "form.stack",
    { "aria-label": "Feedback", onsubmit: (event) => (event.preventDefault(), send(verdict)) },
    h("label.field", "Comment (optional)", comment),
    h("label.field", "The right answer (optional)", expected),
    h("div.buttons", h("button", "Save feedback")),
  );
  let verdict = null;
  let sending = Promise.resolve(); // One at a time, so that the last click wins.

  function send(good) {
    const body = { run_id, good, comment: comment.value, expected: expected.value };
    fill(outcome, h("span.note", "Saving…"));
    sending = sending
      .then(() => json("POST", "traces/feedback", body))
      .then(
        () => {
          verdict = good;
          for (const [button, value] of thumbs) button.setAttribute("aria-pressed", value === good);
          if (!form.isConnected) details.append(form);
          fill(outcome, h("span.note", "Feedback saved."));
        },
        (error) => fill(outcome, notice("bad", error.message)),
      );
  }

  const thumbs = new Map([
    [iconButton("thumbUp", "Good reply", () => send(true)), true],
    [iconButton("thumbDown", "Bad reply", () => send(false)), false],
  ]);
  for (const button of thumbs.keys()) view.actions.appendChild(button).setAttribute("aria-pressed", false);
  view.element.append(h("div.stack.feedback", details, outcome));
}

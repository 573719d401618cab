// The server's settings, with tests of the model and the sandbox.
import { json } from "./api.js";
import { fill, h, notice } from "./run/dom.js";
import { duration } from "./run/format.js";
import { essential, finding } from "./welcome.js";

const MODEL = {
  DSPY_LM_MODEL: ["Model"],
  DSPY_LLM_API_KEY: ["API key"],
  DSPY_LM_API_BASE: ["Address", "Only for a local or compatible server"],
  DSPY_DELEGATE_LM_MODEL: ["Model for sub-queries", "The same model"],
};
const SANDBOX = { FLEET_RLM_PROVIDER: ["Provider"], DAYTONA_API_KEY: ["Daytona API key"] };
const MORE = {
  DSPY_LM_MAX_TOKENS: ["Longest reply, in tokens"],
  DSPY_LM_MODEL_TYPE: ["OpenAI API", "chat or responses"],
  DSPY_LM_TIMEOUT: ["Longest silence of a model, in seconds"],
  DSPY_LM_CACHE: ["Keep replies on disk and reuse them"],
  DSPY_DELEGATE_LM_API_KEY: ["Key for sub-queries"],
  DSPY_DELEGATE_LM_API_BASE: ["Address for sub-queries"],
  DSPY_DELEGATE_LM_MAX_TOKENS: ["Longest reply to a sub-query"],
  DSPY_DELEGATE_LM_MODEL_TYPE: ["OpenAI API for sub-queries", "chat or responses"],
  DAYTONA_TARGET: ["Daytona region"],
  DAYTONA_API_URL: ["Self-hosted Daytona", "For daytona-v0"],
  DAYTONA_V2_API_URL: ["Other Daytona address", "For daytona"],
};

export function settings({ setTitle }) {
  setTitle("Settings");
  const [form, checks, outcome] = [h("form.stack.wide"), h("div"), h("div.outcome", { role: "status" })];
  const updates = {};
  const fail = (where) => (error) => fill(where, notice("bad", error.message));

  function field({ name, value, secret, source, choices }, editable, [label, hint] = []) {
    const fixed = !editable || source === "environment";
    const shared = { id: name, disabled: fixed, oninput: () => (updates[name] = input.value.trim() || null) };
    const placeholder = secret ? (value ? "Set. Type to replace it." : "Not set") : hint;
    const input = choices
      ? h(
          "select",
          shared,
          choices.map((provider) => h("option", provider)),
        )
      : h("input", {
          ...shared,
          type: secret ? "password" : "text",
          placeholder,
          autocomplete: secret ? "new-password" : "off",
          spellcheck: "false",
        });
    if (!secret) input.value = value ?? "";
    const forget = () =>
      Object.assign(input, { value: "", placeholder: "Removed when you save" }).dispatchEvent(new Event("input"));
    const remove =
      secret &&
      value &&
      !fixed &&
      h("button", { type: "button", onclick: forget, "aria-label": `Remove ${name}` }, "Remove");
    const note = source === "environment" && h("p.note", "Set in the server's environment; change it there.");
    return h(
      "div.setting",
      h("label", { for: name }, label, " ", h("code", name)),
      h("div", h("div.buttons", input, remove), note),
    );
  }

  function tester(route, label) {
    const result = h("div.outcome", { role: "status" });
    async function onclick() {
      if (Object.keys(updates).length)
        return fill(result, notice("warn", "Save first: the test uses the saved settings."));
      fill(result, h("span.spinner", { role: "img", "aria-label": "Testing" }));
      const show = ({ ok, detail, seconds }) =>
        fill(result, ok ? h("p.good", `Works, in ${duration(seconds)}. ${detail}`) : notice("bad", detail));
      json("POST", `runtime/tests/${route}`).then(show, fail(result));
    }
    return h("div.buttons", h("button", { type: "button", onclick }, label), result);
  }

  function draw({ editable, settings: all, example_model }) {
    const model = { ...MODEL, DSPY_LM_MODEL: [...MODEL.DSPY_LM_MODEL, `Such as ${example_model}`] };
    const group = (labels) =>
      all.filter(({ name }) => name in labels).map((each) => field(each, editable, labels[each.name]));
    const rest = all
      .filter(({ name }) => !(name in MODEL || name in SANDBOX))
      .map((each) => field(each, editable, MORE[each.name]));
    fill(
      form,
      !editable && h("p.muted", "This server is shared, so only whoever runs it can change its settings."),
      h("section.card.stack", h("h2", "Model"), group(model), tester("lm", "Test the model")),
      h("section.card.stack", h("h2", "Sandbox"), group(SANDBOX), tester("daytona", "Test the sandbox")),
      rest.length > 0 && h("details.card", h("summary", "More settings"), h("div.stack", rest)),
      editable && h("div.buttons.save", h("button.primary", "Save"), outcome),
    );
    const list = ({ findings, version }) => [
      h("h2", "Checks"),
      h("ul", essential(findings).map(finding)),
      h("p.note", `fleet-rlm ${version}`),
    ];
    json("GET", "runtime/status").then((status) => fill(checks, h("section.card.stack", list(status))), fail(checks));
  }

  form.oninput = () => fill(outcome, h("p.note", "Not saved yet."));
  form.onsubmit = (event) => {
    event.preventDefault();
    if (!Object.keys(updates).length) return fill(outcome, h("p.note", "Nothing has changed."));
    json("PATCH", "runtime/settings", { updates }).then((saved) => {
      for (const name in updates) delete updates[name];
      draw(saved);
      form.querySelector(".save button").focus();
      const overridden = saved.overridden.join(", ");
      fill(
        outcome,
        overridden ? notice("warn", `Saved, but the environment overrides ${overridden}.`) : h("p.good", "Saved."),
      );
    }, fail(outcome));
  };
  json("GET", "runtime/settings").then(draw, fail(form));
  return h("div.scroller", h("div.column.stack.wide", form, checks));
}

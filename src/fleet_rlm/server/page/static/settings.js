// The server's settings, with tests of the model and the sandbox.
import { json } from "./api.js";
import { sandboxFacts } from "./equipment.js";
import { fill, h, notice } from "./run/dom.js";
import { duration } from "./run/format.js";
import { inPlainWords, SETTING_NAMES } from "./run/words.js";
import { unsaved } from "./unsaved.js";
import { essential, finding } from "./welcome.js";

const MODEL = ["DSPY_LM_MODEL", "DSPY_LLM_API_KEY", "DSPY_LM_API_BASE", "DSPY_DELEGATE_LM_MODEL"];
const SANDBOX = ["FLEET_RLM_PROVIDER", "DAYTONA_API_KEY"];
const YES_OR_NO = { True: "Yes", False: "No" };
const HINTS = {
  DSPY_LM_API_BASE: "Only for a local or compatible server",
  DSPY_DELEGATE_LM_MODEL: "The same model",
  DSPY_LM_MODEL_TYPE: "chat or responses",
  DSPY_DELEGATE_LM_MODEL_TYPE: "chat or responses",
  DAYTONA_API_URL: "For daytona-v0",
  DAYTONA_V2_API_URL: "For daytona",
};

const fail = (where) => (error) => fill(where, notice("bad", inPlainWords(error.message)));

function origin({ source, unused }, files) {
  if (source === "environment") return "Set in the server's environment, which comes first. Change it there.";
  if (source === "file" && files.env) return `Set in ${files.env}, which overrides your own settings.`;
  return unused && "What you saved is not used here: the environment or .env names another model, address or key.";
}

function field(setting, { editable, files, example_model }) {
  const { name, value, secret, source, choices } = setting;
  const fixed = !editable || source === "environment";
  const oninput = () => unsaved.set(name, input.value.trim() || null);
  const shared = { id: name, disabled: fixed, oninput };
  const hint = name === "DSPY_LM_MODEL" ? `Such as ${example_model}` : HINTS[name];
  const input = choices
    ? h(
        "select",
        shared,
        choices.map((choice) => h("option", { value: choice }, YES_OR_NO[choice] ?? choice)),
      )
    : h("input", {
        ...shared,
        type: secret ? "password" : "text",
        placeholder: secret ? (value ? "Set. Type to replace it." : "Not set") : hint,
        autocomplete: secret ? "new-password" : "off",
        spellcheck: "false",
      });
  const showRemoved = () => Object.assign(input, { value: "", placeholder: "Removed when you save" });
  if (unsaved.updates[name] === null) showRemoved();
  else input.value = unsaved.updates[name] ?? (secret ? "" : (value ?? ""));
  const onclick = () => showRemoved().dispatchEvent(new Event("input", { bubbles: true }));
  const removable = secret && !fixed && (value || setting.unused);
  const remove = h("button", { type: "button", onclick, "aria-label": `Remove ${SETTING_NAMES[name]}` }, "Remove");
  const note = origin(setting, files);
  return h(
    "div.setting",
    h("label", { for: name }, SETTING_NAMES[name], " ", h("code", name)),
    h("div", h("div.buttons", input, removable && remove), note && h("p.note", note)),
  );
}

/** A result is of the saved settings, so it goes as soon as one that it `dependsOn` is edited. */
function tester(form, route, label, dependsOn) {
  const holder = h("div.outcome", { role: "status" });
  form.addEventListener("input", ({ target }) => dependsOn.test(target.id) && fill(holder));
  function onclick() {
    if (unsaved.any) return fill(holder, notice("warn", "Save first: the test uses the saved settings."));
    const result = fill(holder, h("div", h("span.spinner", { role: "img", "aria-label": "Testing" }))).firstChild;
    const show = ({ ok, detail, seconds }) =>
      ok ? fill(result, h("p.good", `Works, in ${duration(seconds)}. ${detail}`)) : fail(result)({ message: detail });
    json("POST", `runtime/tests/${route}`).then(show, fail(result));
  }
  return h("div.buttons", h("button", { type: "button", onclick }, label), holder);
}

function destination({ user, env }) {
  const where = h("p.note");
  const tell = () =>
    fill(
      where,
      h("code", unsaved.place === "env" ? env : user),
      unsaved.place === "env"
        ? " It comes before your own settings."
        : " Only you can read it. It applies in every folder, and to the command line, unless the environment or a .env file says otherwise.",
    );
  if (!env) unsaved.place = "user";
  const onchange = () => ((unsaved.place = place.value), tell());
  const options = [h("option", { value: "user" }, "Your own settings"), h("option", { value: "env" }, "The .env file")];
  const place = h("select", { "aria-label": "Save to", onchange }, options);
  place.value = unsaved.place;
  tell();
  return h("section.card.stack.destination", h("h2", "Where they are saved"), env && place, where);
}

export function settings({ setTitle }) {
  setTitle("Settings");
  const [page, checks, outcome] = [h("div"), h("div"), h("div.outcome", { role: "status" })];

  function draw(current) {
    const form = h("form.stack.wide", { onsubmit, oninput: showUnsaved });
    const group = (belongs) => current.settings.filter(({ name }) => belongs(name)).map((each) => field(each, current));
    const isMore = (name) => !MODEL.includes(name) && !SANDBOX.includes(name);
    const open = page.querySelector(".more-settings")?.open || Object.keys(unsaved.updates).some(isMore);
    const onclick = () => (unsaved.clear(), draw(current), page.querySelector(".save button").focus());
    const discard = h("button", { type: "button", onclick }, "Discard");
    const saving = h("div.buttons.save", h("button.primary", "Save"), discard, outcome);
    function showUnsaved() {
      discard.hidden = !unsaved.any;
      fill(outcome, unsaved.any && h("p.note", "Not saved yet."));
    }
    const model = [group((name) => MODEL.includes(name)), tester(form, "lm", "Test the model", /^DSPY_/)];
    const sandbox = [
      group((name) => SANDBOX.includes(name)),
      tester(form, "daytona", "Test the sandbox", /^(DAYTONA|FLEET)_/),
    ];
    fill(
      form,
      !current.editable && h("p.muted", "This server is shared, so only whoever runs it can change its settings."),
      h("section.card.stack", h("h2", "Model"), model),
      h("section.card.stack", h("h2", "Sandbox"), sandbox, sandboxFacts()),
      h("details.card.more-settings", { open }, h("summary", "More settings"), h("div.stack", group(isMore))),
      current.editable && [destination(current.files), saving],
    );
    fill(page, form);
    showUnsaved();
    const list = ({ findings, version }) => [
      h("h2", "Checks"),
      h("ul", essential(findings).map(finding)),
      h("p.note", `fleet-rlm ${version}`),
    ];
    json("GET", "runtime/status").then((status) => fill(checks, h("section.card.stack", list(status))), fail(checks));
  }

  function onsubmit(event) {
    event.preventDefault();
    if (!unsaved.any) return fill(outcome, h("p.note", "Nothing has changed."));
    const [updates, save_to] = [{ ...unsaved.updates }, unsaved.place];
    json("PATCH", "runtime/settings", { updates, save_to }).then((saved) => {
      unsaved.clear(updates);
      draw(saved);
      page.querySelector(".save button").focus();
      const said = `Saved in ${saved.files[save_to]}.`;
      const overridden = inPlainWords(saved.overridden.join(", "));
      if (overridden) fill(outcome, notice("warn", `${said} But the environment or .env overrides ${overridden}.`));
      else if (!unsaved.any) fill(outcome, h("p.good", said));
    }, fail(outcome));
  }

  json("GET", "runtime/settings").then(draw, fail(page));
  return h("div.scroller", h("div.column.stack.wide", page, checks));
}

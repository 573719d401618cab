// The first screen: how to start, or what is missing and how to mend it.
import { json } from "./api.js";
import { fill, h, icon, notice } from "./run/dom.js";

export function finding({ subject, status, detail, remedy }) {
  const mark = h(
    `span.mark.${status}`,
    { role: "img", "aria-label": status },
    icon(status === "ok" ? "check" : "alert"),
  );
  return h(
    "li.finding",
    mark,
    h("strong", subject),
    h("div", detail, status !== "ok" && remedy && h("p.muted", remedy)),
  );
}

/** The extras are optional, and none of them is needed for a conversation. */
export const essential = (findings) => findings.filter(({ subject }) => !subject.startsWith("extra "));

function report({ ready, mode, model, provider, findings }) {
  const problems = essential(findings).filter(({ status }) => status !== "ok");
  const list = problems.length > 0 && h("ul.card", problems.map(finding));
  if (ready) return [h("p.note", h("span.mark.ok", icon("check")), `Ready · ${model} · ${provider} sandbox`), list];
  const next =
    mode === "local" ? h("a.button", { href: "#settings" }, "Open Settings") : h("p", "Ask whoever runs this server.");
  return [h("h3", "Before you can start"), list, next];
}

export function welcome() {
  const status = h("div.stack.status", { role: "status" }, h("p.note", h("span.spinner"), "Checking the setup"));
  json("GET", "runtime/status").then(
    (found) => fill(status, report(found)),
    (error) => fill(status, notice("bad", error.message)),
  );
  const lead =
    "Drop in files or name a repo, then ask. The agent runs code in a sandbox, shows each step, and cites the lines that it used.";
  return h("section.welcome.stack", h("h2", "What shall we look into?"), h("p.muted", lead), status);
}

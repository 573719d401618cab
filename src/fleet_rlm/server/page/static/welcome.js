// The first screen: how to start, or what is missing and how to mend it.
import { json } from "./api.js";
import { fill, h, icon, notice } from "./run/dom.js";
import { inPlainWords } from "./run/words.js";
import { unsaved } from "./unsaved.js";
import { uploadLimits } from "./uploads.js";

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
    h("div", inPlainWords(detail), status !== "ok" && remedy && h("p.muted", inPlainWords(remedy))),
  );
}

/** The extras are optional, and none of them is needed for a conversation. */
export const essential = (findings) => findings.filter(({ subject }) => !subject.startsWith("extra "));

function report({ ready, mode, model, provider, findings, failed_tests }) {
  const failed = failed_tests.map((detail) => ({ subject: "last test", status: "failed", detail }));
  const problems = [...failed, ...essential(findings).filter(({ status }) => status !== "ok")];
  const list = problems.length > 0 && h("ul.card", problems.map(finding));
  if (ready && !failed.length)
    return [h("p.note", h("span.mark.ok", icon("check")), `Ready · ${model} · ${provider} sandbox`), list];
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
  const limits = h("p.note");
  uploadLimits().then((text) => fill(limits, text), () => {}); // The status reports a server that does not answer.
  const lead =
    "Drop in files or name a repo, then ask. The agent runs code in a sandbox, shows each step, and cites the lines that it used.";
  const reminder =
    unsaved.any && notice("warn", "Your changes in ", h("a", { href: "#settings" }, "Settings"), " are not saved yet.");
  return h("section.welcome.stack", h("h2", "What shall we look into?"), h("p.muted", lead), limits, reminder, status);
}

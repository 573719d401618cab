// What a sandbox is: how it is kept apart from the machine, and what it has installed.
import { json } from "./api.js";
import { fill, h, notice } from "./run/dom.js";
import { count } from "./run/format.js";
import { inPlainWords } from "./run/words.js";

const TIERS = {
  "namespaces+landlock+seccomp": "Full tier: it has its own /tmp, processes and loopback, and no other network",
  "landlock+seccomp": "Plain tier: its files and system calls are confined, and it has no network and no /tmp",
  seatbelt: "Confined by macOS, with no network",
  none: "Not confined: code can do whatever you can",
};

function facts({ provider, isolation, python, added, packages }) {
  const row = (label, ...content) => h("div.setting", h("span.muted", label), h("div", content));
  const flag = h("code", "--package NAME");
  return [
    row("Tier", TIERS[isolation] ?? `A ${provider} sandbox`, " ", h("code.muted", isolation)),
    row("Python", python),
    row("Added packages", added.join(", ") || ["None. To add one, start the server with ", flag, "."]),
    row(count(packages.length, "package"), h("p.packages", { tabindex: 0 }, packages.join(", "))),
  ];
}

/** It asks a sandbox, which may cost money, and so only once it is opened. */
export function sandboxFacts() {
  const inside = h("div.stack", { role: "status" });
  function ontoggle({ target }) {
    if (!target.open) return;
    fill(inside, h("p.note", h("span.spinner"), "Asking a sandbox"));
    json("GET", "runtime/sandbox").then(
      (found) => fill(inside, facts(found)),
      (error) => fill(inside, notice("bad", inPlainWords(error.message))),
    );
  }
  return h("details.equipment", { ontoggle }, h("summary", "Tier and packages"), inside);
}

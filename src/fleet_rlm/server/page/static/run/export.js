// The start of an exported run, whose data is in the file itself.
import { h } from "./dom.js";
import { TurnView } from "./turn.js";

const run = JSON.parse(document.getElementById("run").textContent);
const included = new Map(run.files);
const view = new TurnView(run.request, {
  markdown: async () => run.answer,
  async file(name) {
    if (!included.has(name)) throw new Error("Not included: it was too large, or is gone.");
    return new Blob([Uint8Array.from(atob(included.get(name)), (character) => character.charCodeAt(0))]);
  },
});
for (const event of run.events) view.add(event);
view.cutShort("The log ends here. The run was still going, or its process was stopped.");

const facts = [run.timestamp && new Date(run.timestamp).toLocaleString(), run.model, run.id].filter(Boolean);
document
  .querySelector("main")
  .append(h("header", h("h1", "fleet-rlm run"), h("p.muted", facts.join(" · "))), view.element);

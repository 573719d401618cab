// The start of an exported run or conversation, whose data is in the file itself.
import { h } from "./dom.js";
import { TurnView } from "./turn.js";

function exportedTurn({ request, events, answer, files }) {
  const included = new Map(files);
  const view = new TurnView(request, {
    markdown: async () => answer, // With none, the start of a reply is shown as plain text.
    async file(name) {
      if (!included.has(name)) throw new Error("Not included: it was too large, or is gone.");
      return new Blob([Uint8Array.from(atob(included.get(name)), (character) => character.charCodeAt(0))]);
    },
  });
  for (const event of events) view.add(event);
  view.cutShort("The log ends here. The run was still going, or its process was stopped.");
  return view.element;
}

const exported = JSON.parse(document.getElementById("run").textContent);
const facts = [exported.timestamp && new Date(exported.timestamp).toLocaleString(), ...exported.facts].filter(Boolean);
document
  .querySelector("main")
  .append(h("header", h("h1", exported.heading), h("p.muted", facts.join(" · "))), ...exported.turns.map(exportedTurn));

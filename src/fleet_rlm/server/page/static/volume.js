// Browsing the user's volume, a folder at a time.
import { json } from "./api.js";
import { fill, h, icon, notice } from "./run/dom.js";
import { fileSize, visible } from "./run/format.js";

const MOST_ENTRIES = 2000; // Below this, `truncated` only means that a folder has folders.
const loading = () => h("p.note", h("span.spinner"), "Loading");

async function load(into, route, draw) {
  fill(into, loading());
  try {
    fill(into, draw(await json("GET", `runtime/volume/${route}`)));
  } catch (error) {
    fill(into, notice("bad", error.message));
  }
}

function folder(into, path) {
  const order = (a, b) => (a.kind !== "folder") - (b.kind !== "folder") || a.path.localeCompare(b.path);
  load(into, `tree?${new URLSearchParams({ path, depth: 1 })}`, ({ entries, truncated }) => [
    entries.length ? entries.sort(order).map(entry) : h("p.note", "Nothing is here yet."),
    truncated && entries.length >= MOST_ENTRIES && h("p.note", "There is more here than can be listed."),
  ]);
}

function file(into, path) {
  load(into, `file?${new URLSearchParams({ path })}`, ({ text, truncated }) => [
    text === null ? h("p.note", "This is not a text file.") : h("div.block", h("pre", visible(text) || "(empty)")),
    text !== null && truncated && h("p.note", "Only the start of the file is shown."),
  ]);
}

function entry({ path, kind, size }) {
  const [inside, isFile] = [h("div.inside"), kind !== "folder"];
  const ontoggle = ({ target }) => target.open && (isFile ? file : folder)(inside, path);
  const name = h("span.title", path.split("/").pop());
  const summary = h(
    "summary",
    icon("chevron"),
    icon(isFile ? "file" : "folder"),
    name,
    isFile && h("span.size", fileSize(size)),
  );
  return h("details.node", { ontoggle }, summary, inside);
}

export function volume({ setTitle }) {
  setTitle("Volume");
  const root = h("div.card.volume");
  folder(root, ".");
  const lead = h(
    "p.muted",
    "Your lasting files. Every conversation of yours shares them, and the agent keeps its memory here.",
  );
  return h("div.scroller", h("div.column.stack", lead, root));
}

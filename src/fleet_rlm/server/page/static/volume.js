// Browsing the user's volume, a folder at a time.
import { json, request } from "./api.js";
import { fill, h, icon, iconButton, notice } from "./run/dom.js";
import { fileView } from "./run/files.js";
import { fileSize, visible } from "./run/format.js";

const MOST_ENTRIES = 2000; // Below this, `truncated` only means that a folder has folders.
const loading = () => h("p.note", h("span.spinner"), "Loading");
const empty = () => h("p.note", "Nothing is here.");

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
    entries.length ? entries.sort(order).map(entry) : empty(),
    truncated && entries.length >= MOST_ENTRIES && h("p.note", "There is more here than can be listed."),
  ]);
}

function file(into, path) {
  const query = new URLSearchParams({ path });
  const download = async () => (await request("GET", `runtime/volume/download?${query}`)).blob();
  load(into, `file?${query}`, ({ text, truncated, size }) => [
    text !== null && h("div.block", h("pre", visible(text) || "(empty)")),
    text !== null && truncated && h("p.note", "Only the start of the file is shown."),
    fileView(path.split("/").pop(), size, download),
  ]);
}

async function remove(row, { path, kind }, problem) {
  if (!confirm(`Delete ${visible(path)}${kind === "folder" ? " and all that is in it" : ""}? That cannot be undone.`))
    return;
  try {
    await request("DELETE", `runtime/volume/file?${new URLSearchParams({ path, recursive: kind === "folder" })}`);
  } catch (error) {
    if (error.code !== "not_found") return fill(problem, notice("bad", error.message));
  }
  const near = row.nextElementSibling ?? row.previousElementSibling ?? row.parentElement.closest("details");
  near?.querySelector("summary")?.focus();
  if (row.parentElement.children.length === 1) row.after(empty());
  row.remove();
}

function entry({ path, kind, size }) {
  const [inside, problem, isFile] = [h("div.inside"), h("div"), kind !== "folder"];
  const ontoggle = ({ target }) => target.open && (isFile ? file : folder)(inside, path);
  const name = h("span.title", visible(path.split("/").pop()));
  const summary = h(
    "summary",
    icon("chevron"),
    icon(isFile ? "file" : "folder"),
    name,
    isFile && h("span.size", fileSize(size)),
  );
  const trash = iconButton("trash", `Delete ${path}`, () => remove(row, { path, kind }, problem));
  const row = h("div.stored", h("details.node", { ontoggle }, summary, inside), trash, problem);
  return row;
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

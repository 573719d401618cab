// The files and folders of a conversation, as the composer shows them.
import { json, token } from "./api.js";
import { Attachments } from "./attachments.js";
import { onDrop, picked } from "./picking.js";
import { fill, h, icon, iconButton, notice } from "./run/dom.js";
import { count, fileSize } from "./run/format.js";

let shown = null; // The one on the screen.
let unclaimed = []; // What was dropped on another screen, for the new conversation that it opens.

onDrop((items) => {
  if (shown) shown.add(items);
  else if (token()) [unclaimed, location.hash] = [items, "#new"];
});

export class Uploads {
  #chips = new Map(); // By transfer, or by what is stored. They are kept, and so is the focus in them.
  #told = new Map();

  constructor(composer) {
    const { id, shell } = composer.conversation;
    const { signal } = shell;
    [this.composer, this.attachments] = [composer, Attachments.of(id)];
    [this.list, this.notes] = [h("div.uploads"), h("div.upload-notes", { role: "status" })];
    this.element = [this.notes, this.list];
    this.buttons = [this.#picker("plus", "Files", { multiple: true }), this.#picker("folder", "Folder", { webkitdirectory: true })];
    this.attachments.addEventListener("change", () => this.#draw(), { signal });
    shell.socket.addEventListener("deleted", ({ detail }) => Attachments.of(detail).cancelAll(), { signal });
    shown = this;
    signal.addEventListener("abort", () => (shown = null));
    this.add(unclaimed.splice(0));
  }

  add(items) {
    if (!items.length) return this.#draw();
    this.attachments.add(items, this.composer.conversation);
    this.list.scrollTo(this.list.scrollWidth, this.list.scrollHeight);
  }

  /** From the conversation as the server has it. */
  restore(uploads) {
    this.attachments.restore(uploads);
  }

  /** Waits for those on their way, and says whether all came. */
  arrived() {
    return this.attachments.arrived();
  }

  #picker(symbol, label, kind) {
    const onchange = () => (this.add(picked(input.files)), (input.value = ""));
    const input = h("input", { type: "file", hidden: true, onchange, ...kind });
    const tell = () => uploadLimits().then((text) => (button.title = text), () => {});
    const attributes = { type: "button", onclick: () => input.click(), onpointerenter: tell, onfocus: tell };
    const button = h("button.quiet.pick", attributes, icon(symbol), h("span", label));
    return [button, input];
  }

  #draw() {
    const { stored, transfers, notes } = this.attachments;
    const hadFocus = this.list.contains(document.activeElement);
    const chips = stored.map((upload) => [JSON.stringify(upload), () => this.#storedChip(upload)]);
    for (const transfer of transfers) chips.push([transfer, () => transferChip(transfer)]);
    match(this.list, this.#chips, new Map(chips));
    match(this.notes, this.#told, new Map(notes.map((note) => [note, () => notice(...note)])));
    for (const transfer of transfers) showProgress(this.#chips.get(transfer), transfer);
    if (hadFocus && !this.list.contains(document.activeElement)) this.composer.text.focus();
  }

  #storedChip({ name, size_bytes, file_count }) {
    const { composer, attachments } = this;
    const remove = () => attachments.remove(name, composer.conversation).catch((error) => composer.complain(error.message));
    const size = [file_count && count(file_count, "file"), fileSize(size_bytes)].filter(Boolean).join(", ");
    const parts = [icon(file_count ? "folder" : "file"), h("span.name", { title: name }, name), h("span.muted", size)];
    return h("span.chip", parts, iconButton("close", `Remove ${name}`, remove));
  }
}

/** Makes the children of `parent` those that are `wanted`, by key. `made` has the ones that it has. */
function match(parent, made, wanted) {
  for (const [key, element] of made) if (!wanted.has(key)) (element.remove(), made.delete(key));
  let next = null;
  for (const [key, make] of [...wanted].reverse()) {
    if (!made.has(key)) made.set(key, parent.insertBefore(make(), next));
    next = made.get(key);
  }
}

function transferChip({ name, isFolder, cancel }) {
  const label = [icon(isFolder ? "folder" : "file"), h("span.name", { title: name }, name)];
  const bar = h("progress", { "aria-label": `Uploading ${name}` });
  return h("span.chip", label, bar, h("span.muted"), iconButton("close", `Cancel the upload of ${name}`, cancel));
}

function showProgress(chip, { sent, size }) {
  if (!size) return;
  chip.querySelector("progress").value = sent / size;
  fill(chip.querySelector(".muted"), `${Math.floor((100 * sent) / size)}% of ${fileSize(size)}`);
}

export async function uploadLimits() {
  const { max_upload_bytes, max_folder_files, quota_bytes, used_bytes } = await json("GET", "uploads/limits");
  const each = `A file or folder may have ${fileSize(max_upload_bytes)}, and a folder ${count(max_folder_files, "file")}.`;
  return quota_bytes ? `${each} You have used ${fileSize(used_bytes)} of your ${fileSize(quota_bytes)}.` : each;
}

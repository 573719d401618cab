// The files of a conversation, as the composer shows them.
import { json, request } from "./api.js";
import { fill, h, icon, iconButton, notice } from "./run/dom.js";
import { fileSize } from "./run/format.js";

export class Uploads {
  #chips = new Map();
  #uploading = new Set();

  constructor(composer) {
    this.composer = composer;
    this.element = h("div.uploads");
    const onchange = () => (this.#upload(picker.files), (picker.value = ""));
    const picker = h("input", { type: "file", multiple: true, hidden: true, onchange });
    this.buttons = [h("button.quiet", { type: "button", onclick: () => picker.click() }, icon("plus"), "Files"), picker];
  }

  /** From the conversation as the server has it. */
  restore(uploads) {
    for (const upload of uploads) this.#add(upload);
  }

  /** Waits for those on their way, and says whether all came. */
  async arrived() {
    return (await Promise.all(this.#uploading)).every(Boolean);
  }

  takeDrops(area) {
    area.ondragover =
      area.ondragleave =
      area.ondrop =
        (event) => {
          if (!event.dataTransfer.types.includes("Files")) return;
          event.preventDefault();
          area.classList.toggle("dropping", event.type === "dragover");
          if (event.type === "drop") this.#upload(event.dataTransfer.files);
        };
  }

  #upload(files) {
    const { problem } = this.composer;
    fill(problem);
    for (const file of files) {
      const waiting = this.element.appendChild(
        h("span.chip", h("span.spinner", { role: "img", "aria-label": "Uploading" }), file.name),
      );
      const upload = this.#route(file.name)
        .then(async (route) => (this.#add(await json("PUT", route, file)), true))
        .catch((error) => void problem.append(notice("bad", `${file.name} was not uploaded. ${error.message}`)))
        .finally(() => (waiting.remove(), this.#uploading.delete(upload)));
      this.#uploading.add(upload);
    }
  }

  async #route(name) {
    return `${await this.composer.conversation.route()}/uploads/${encodeURIComponent(name)}`;
  }

  #add({ name, size_bytes }) {
    const remove = async () => {
      try {
        await request("DELETE", await this.#route(name));
        chip.remove();
        this.composer.text.focus();
      } catch (error) {
        this.composer.complain(error.message);
      }
    };
    const size = h("span.muted", fileSize(size_bytes));
    const chip = h("span.chip", icon("file"), name, size, iconButton("close", `Remove ${name}`, remove));
    this.#chips.get(name)?.remove();
    this.#chips.set(name, this.element.appendChild(chip));
  }
}

// A file that a run made: a picture is shown, and any file can be saved.
import { fill, h, icon } from "./dom.js";
import { fileSize } from "./format.js";

const IMAGES = { png: "png", jpg: "jpeg", jpeg: "jpeg", gif: "gif", webp: "webp", svg: "svg+xml" };

/** Never under its own type: a blob has the page's origin, so HTML or SVG in one could act as the page. */
export function save(blob, name) {
  const href = URL.createObjectURL(new Blob([blob], { type: "application/octet-stream" }));
  h("a", { href, download: name.split("/").pop() }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** `load` gives a promise of the file's blob. */
export function fileView(name, bytes, load) {
  const problem = h("span.note", { role: "status" });
  const attempt = (use) =>
    load()
      .then(use)
      .then(
        () => fill(problem),
        (error) => fill(problem, error.message),
      );
  const onclick = () => attempt((blob) => save(blob, name));
  const button = h("button.chip", { onclick, "aria-label": `Download ${name}` }, icon("download"), name);
  button.append(h("span.muted", fileSize(bytes)));
  const view = h("figure.file", h("figcaption", button, problem));
  const type = IMAGES[name.split(".").pop().toLowerCase()];
  if (typeof type === "string") {
    const reader = new FileReader();
    reader.onload = () => view.prepend(h("img", { src: reader.result, alt: `Picture made by the run: ${name}` }));
    attempt((blob) => reader.readAsDataURL(new Blob([blob], { type: `image/${type}` })));
  }
  return view;
}

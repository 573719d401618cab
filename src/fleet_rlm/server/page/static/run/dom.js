// Making elements. A string is always added as text.

/** `tag` may have classes, as in "p.note". An attribute `onclick` is a listener. Empty children are left out. */
export function h(tag, ...rest) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  element.classList.add(...classes);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(key, value === true ? "" : value);
  }
  return fill(element, rest);
}

export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

const ICONS = {
  alert: "M8 2 1.5 13.5h13zM8 6.5v3M8 11.5v.1",
  check: "m3 8.5 3.2 3.2L13 4.5",
  chevron: "m6 4 4 4-4 4",
  close: "m4 4 8 8M12 4l-8 8",
  copy: "M5.5 5.5h8v8h-8zM10.5 3.5v-1h-8v8h1",
  download: "M8 2v8M4.5 7 8 10.5 11.5 7M3 13.5h10",
  file: "M3.5 1.5h5.5l3.5 3.5v9.5h-9zM9 1.5V5h3.5",
  folder: "M1.5 3h4.5l1.5 2h7v8h-13z",
  menu: "M2.5 4h11M2.5 8h11M2.5 12h11",
  pencil: "m2.5 13.5.7-3.2 8-8 2.5 2.5-8 8zM9.5 4 12 6.5",
  plus: "M8 3v10M3 8h10",
  repo: "M4.5 2v12M4.5 11c0-4 7-1.5 7-6.5M10 3a1.5 1.5 0 1 0 3 0 1.5 1.5 0 1 0-3 0",
  send: "M8 13V3M3.5 7.5 8 3l4.5 4.5",
  settings: "M2 4.5h12M2 11.5h12M6 2.5v4M10.5 9.5v4",
  stop: "M4.5 4.5h7v7h-7z",
  thumbDown: "M5 9H2V2.5h3zM5 9l3 5c1.5 0 1.8-1.5 1-4h5l-1.5-7.5H5",
  thumbUp: "M5 7H2v6.5h3zM5 7l3-5c1.5 0 1.8 1.5 1 4h5l-1.5 7.5H5",
  trash: "M2.5 4h11M6 4V2h4v2M4 4l.6 10h6.8L12 4",
};

export function icon(name) {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  const attributes = { class: `icon ${name}`, viewBox: "0 0 16 16", "aria-hidden": "true" };
  for (const [key, value] of Object.entries(attributes)) svg.setAttribute(key, value);
  path.setAttribute("d", ICONS[name]);
  svg.append(path);
  return svg;
}

export function iconButton(name, label, onclick) {
  return h("button.quiet.square", { type: "button", "aria-label": label, title: label, onclick }, icon(name));
}

/** `tone` is "warn" or "bad". */
export function notice(tone, ...content) {
  return h(`div.notice.${tone}`, { role: tone === "bad" && "alert" }, icon("alert"), h("div", content));
}

const policy = globalThis.trustedTypes?.createPolicy("markdown", { createHTML: (html) => html });

/** The one way in for HTML, and only for what `markdown.py` made. */
export function setMarkdown(element, html) {
  element.innerHTML = policy?.createHTML(html) ?? html;
}

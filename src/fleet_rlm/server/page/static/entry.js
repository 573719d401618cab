// A conversation in the sidebar, and renaming, exporting and deleting it.
import { request } from "./api.js";
import { fullDate, shortDate } from "./dates.js";
import { dropDraft, readDraft } from "./drafts.js";
import { h, iconButton } from "./run/dom.js";
import { save } from "./run/files.js";

/** One with only uploads so far goes by what is being typed in it. */
export const titleOf = ({ id, title }) => title || readDraft(id).text?.trim().slice(0, 80) || "Untitled";

export function entry(session, sidebar) {
  const [{ id, excerpt }, title, date] = [session, titleOf(session), new Date(session.updated_at)];
  const route = `sessions/${id}`;
  const action = (name, verb, act) => {
    const button = iconButton(name, `${verb} ${title}`, () => act().catch((error) => sidebar.complain(error)));
    return Object.assign(button, { title: verb });
  };

  async function rename() {
    const typed = await editTitle(row, session.title);
    try {
      if (typed && typed !== session.title) await request("PATCH", route, { title: typed });
    } finally {
      await sidebar.refresh();
    }
  }

  async function download() {
    const html = await (await request("GET", `${route}/export`)).blob();
    const name = title.match(/[\p{L}\p{M}\p{N}]+/gu)?.join("-") ?? "conversation";
    save(html, `${[...name].slice(0, 60).join("")}.html`);
  }

  async function remove() {
    if (!confirm(`Delete "${title}", with its uploads and files? This cannot be undone.`)) return;
    if (location.hash === `#c/${id}`) location.replace("#new");
    await request("DELETE", route).catch((error) => error.code === "not_found" || Promise.reject(error));
    dropDraft(id);
    await sidebar.refresh();
  }

  const lines = [h("span.title", title), excerpt && h("span.title.note", excerpt)];
  const row = h(
    "li.entry",
    { "data-id": id },
    h("a.row", { href: `#c/${id}`, title: `${title}\n${fullDate(date)}` }, lines),
    h("time", { datetime: session.updated_at }, shortDate(date)),
    action("pencil", "Rename", rename),
    action("download", "Export", download),
    action("trash", "Delete", remove),
  );
  return row;
}

/** Enter, or leaving the box, gives what was typed. Escape gives nothing. */
function editTitle(row, title) {
  const input = h("input", { "aria-label": "Title", value: title, maxlength: 200 });
  row.classList.add("renaming");
  row.append(input);
  input.focus();
  input.select();
  return new Promise((resolve) => {
    const end = (typed, refocus) => {
      input.onblur = null;
      row.classList.remove("renaming");
      if (refocus) row.querySelector("a").focus();
      input.remove();
      resolve(typed?.trim());
    };
    input.onblur = () => document.hasFocus() && end(input.value);
    input.onkeydown = (event) => {
      if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
      event.preventDefault(); // Enter would follow the link, and Escape close a phone's menu.
      end(event.key === "Enter" ? input.value : null, true);
    };
  });
}

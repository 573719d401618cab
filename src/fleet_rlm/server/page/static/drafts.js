// What has been typed and not sent. It lasts through a reload, in this tab only.

// Only here does a repo's address keep its password, and a draft that is too large to store its text.
const whole = new Map();
// A token may stand in place of the user's name, and a password may be only half typed.
const WEB_LOGIN = /^(https?:\/\/)(?:[^/[]*:(?!\d+(?:\/|$)).*@|[^/]*@)/i;
const PASSWORD = /^([\w+.-]+:\/\/[^/:@[]*):(?!\d+(?:\/|$))(?:.*(?=@)|.*)/;

export const withoutPassword = (url) => url.replace(WEB_LOGIN, "$1").replace(PASSWORD, "$1");

/** `key` is a conversation's id or "new". That of an answer goes on with a slash and its question's id. */
export const readDraft = (key) => whole.get(key) ?? JSON.parse(sessionStorage.getItem(`draft:${key}`)) ?? {};

export function saveDraft(key, draft) {
  whole.set(key, draft);
  const stored = JSON.stringify(draft, (name, value) => (name === "repo_url" ? withoutPassword(value) : value));
  try {
    sessionStorage.setItem(`draft:${key}`, stored);
  } catch {
    sessionStorage.removeItem(`draft:${key}`);
  }
}

/** With those of its answers. */
export function dropDraft(key) {
  const belongs = (name) => name === key || name.startsWith(`${key}/`);
  for (const name of [...whole.keys()].filter(belongs)) whole.delete(name);
  for (const name of Object.keys(sessionStorage)) if (belongs(name.replace(/^draft:/, ""))) sessionStorage.removeItem(name);
}

// Whose tab this is. The token stays in the tab's own storage, and goes only to a tab that the user opens from it.
import { token } from "./api.js";

const PASS_MS = 60_000;
const ANSWER_MS = 3000;
const signOuts = new BroadcastChannel("signout");

/** Forgets what another user left here. */
export function claimTab({ tenant, user, mode }) {
  const [owner, before, own] = [JSON.stringify([tenant, user]), sessionStorage.getItem("owner"), token()];
  if (before ? before !== owner : mode === "shared") sessionStorage.clear();
  if (before && before !== owner) history.replaceState(null, "", location.pathname);
  sessionStorage.setItem("token", own);
  sessionStorage.setItem("owner", owner);
}

/** In all of this user's tabs. */
export function signOut() {
  signOuts.postMessage(sessionStorage.getItem("owner"));
  leave();
}

signOuts.onmessage = ({ data }) => data === sessionStorage.getItem("owner") && leave();

function leave() {
  sessionStorage.clear();
  history.replaceState(null, "", location.pathname);
  location.reload();
}

/** A link that may open in a new tab gets a pass: the unguessable name of a channel that gives the token once. */
export function offerPasses() {
  const offer = (event) => {
    const link = event.target.closest?.('a[href^="#"]');
    const opensHere = event.type === "click" && !(event.ctrlKey || event.metaKey || event.shiftKey);
    if (!link || opensHere || link.hash.startsWith("#pass=")) return;
    const [pass, to] = [crypto.getRandomValues(new Uint32Array(4)).join("-"), link.hash];
    const channel = new BroadcastChannel(pass);
    channel.onmessage = () => (channel.postMessage(token()), channel.close());
    setTimeout(() => channel.close(), PASS_MS);
    link.setAttribute("href", `#${new URLSearchParams({ pass, to: to.slice(1) })}`);
    setTimeout(() => link.setAttribute("href", to));
  };
  for (const type of ["click", "auxclick", "contextmenu"]) addEventListener(type, offer);
}

/** Takes a pass out of the address, and asks for its token. */
export async function usePass() {
  const given = new URLSearchParams(location.hash.slice(1));
  if (!given.has("pass")) return;
  history.replaceState(null, "", `#${given.get("to") ?? ""}`);
  if (token()) return;
  const channel = new BroadcastChannel(given.get("pass"));
  const answer = await new Promise((resolve) => {
    channel.onmessage = ({ data }) => resolve(data);
    channel.postMessage(null);
    setTimeout(resolve, ANSWER_MS);
  });
  channel.close();
  if (answer) sessionStorage.setItem("token", answer);
}

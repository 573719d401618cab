// The start of the page: signing in, the frame around the screens, and which screen the address means.
import { json, token, useToken } from "./api.js";
import { Conversation } from "./conversation.js";
import { dropDraft } from "./drafts.js";
import { login, TOKEN } from "./login.js";
import { guardPresses } from "./presses.js";
import { fill, h, icon, notice } from "./run/dom.js";
import { Waiting } from "./run/waiting.js";
import { settings } from "./settings.js";
import { Sidebar } from "./sidebar.js";
import { Socket } from "./socket.js";
import { claimTab, offerPasses, usePass } from "./tabs.js";
import { volume } from "./volume.js";

function takeToken() {
  const given = new URLSearchParams(location.hash.slice(1)).get("token");
  if (given === null) return false;
  history.replaceState(null, "", location.pathname);
  sessionStorage.setItem("token", given);
  return true;
}

function askForToken(problem) {
  sessionStorage.removeItem("token");
  document.title = "fleet-rlm";
  fill(document.body, login(problem));
}

function workbench(me) {
  claimTab(me);
  const [socket, sidebar] = [new Socket(), new Sidebar(me)];
  const [title, screen, announcer] = [h("h1", { tabindex: -1 }), h("div.screen"), h("div.unseen", { role: "status" })];
  const connection = h("span", { role: "status" });
  const menu = h("button.quiet.square.menu", { "aria-label": "Menu", popovertarget: "sidebar" }, icon("menu"));
  const skip = h("button.skip", { onclick: () => focus() }, "Skip to the content");
  fill(document.body, skip, sidebar.element, h("main", h("header.bar", menu, title, connection), screen), announcer);

  const focus = () => ((matchMedia("(pointer: fine)").matches && screen.querySelector("textarea")) || title).focus();
  const setTitle = (text) => (document.title = `${(title.textContent = text)} - fleet-rlm`);
  const announce = (text) => fill(announcer, text);
  let leaving;

  function show() {
    leaving?.abort();
    if (!token()) return;
    const { signal } = (leaving = new AbortController());
    const shell = { socket, sidebar, signal, announce, setTitle: (text) => signal.aborted || setTitle(text) };
    const other = { "#settings": settings, "#volume": volume }[location.hash];
    fill(screen, other ? other(shell) : new Conversation(location.hash.match(/^#c\/([\w-]+)$/)?.[1], shell).element);
    sidebar.draw();
    focus();
  }

  socket.addEventListener("open", () => (fill(connection), sidebar.refresh()));
  socket.addEventListener("close", () => fill(connection, h("span.flag.warn", "Reconnecting…")));
  for (const type of ["open", "close"]) socket.addEventListener(type, () => (Waiting.disconnected = type === "close"));
  socket.addEventListener("changed", () => sidebar.refresh());
  socket.addEventListener("deleted", ({ detail: id }) => (dropDraft(id), sidebar.refresh()));
  addEventListener("focus", () => token() && sidebar.refresh()); // Other server processes send no notices.
  addEventListener("signedout", () => leaving.abort());
  addEventListener("hashchange", show);
  socket.connect();
  show();
}

guardPresses();
offerPasses();
takeToken();
await usePass();
addEventListener("hashchange", (event) => takeToken() && (event.stopImmediatePropagation(), useToken(token())));
addEventListener("signedout", ({ detail }) => token() && askForToken(detail ?? "That token was not accepted."));
if (!TOKEN.test(token())) askForToken(token() && "A browser can only use a token of letters, digits and . _ ~ + -");
else {
  json("GET", "auth/me").then(workbench, (error) => {
    const again = h("button", { onclick: () => location.reload() }, "Try again");
    if (token()) fill(document.body, h("main.login", h("div.stack", notice("bad", error.message), again)));
  });
}

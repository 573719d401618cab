// Asking for a token.
import { useToken } from "./api.js";
import { h, notice } from "./run/dom.js";

/** What both a header and a subprotocol can carry. */
export const TOKEN = /^[\w.~+-]+$/;

export function login(problem) {
  const input = h("input", { type: "password", required: true, autocomplete: "off", autofocus: true });
  const onsubmit = (event) => {
    event.preventDefault();
    const [typed, fragment] = input.value.trim().split("#");
    useToken(new URLSearchParams(fragment).get("token") ?? typed);
  };
  return h(
    "main.login",
    h(
      "form.stack",
      { onsubmit },
      h("img", { src: "static/icon.svg", alt: "", width: 40, height: 40 }),
      h("h1", "Sign in to fleet-rlm"),
      h("p.muted", "Paste the link that the server printed when it started, or the token that you were given."),
      problem && notice("bad", problem),
      h("label.field", "Link or token", input),
      h("button.primary", "Sign in"),
    ),
  );
}

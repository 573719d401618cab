// The token, and the server's HTTP routes.

export const UNREACHABLE = "The server cannot be reached. Check that it is running, then try again.";

export const token = () => sessionStorage.getItem("token") ?? "";

/** Starts the page again with this token. Drafts are kept. */
export function useToken(value) {
  sessionStorage.setItem("token", value);
  location.reload();
}

export const address = (route) => new URL(`api/v1/${route}`, location.href);

export const escapePath = (path) => path.split("/").map(encodeURIComponent).join("/");

/** A failure has the server's `code`, `message` and other fields. A refused token also raises `signedout` on the window. */
export async function request(method, route, body) {
  const headers = { Authorization: `Bearer ${token()}` };
  if (body && !(body instanceof Blob)) [headers["Content-Type"], body] = ["application/json", JSON.stringify(body)];
  const response = await fetch(address(route), { method, headers, body }).catch(() => {
    throw new Error(UNREACHABLE);
  });
  if (response.ok) return response;
  const { message, ...details } = await response.json().catch(() => ({}));
  if (response.status === 401) dispatchEvent(new CustomEvent("signedout", { detail: message }));
  throw Object.assign(new Error(message ?? `The server answered ${response.status}. Try again.`), details);
}

export const json = async (method, route, body) => (await request(method, route, body)).json();

// Requests to the server, and who makes them.

import { $ } from "./dom.js";

const SECONDS_TO_WAIT = 60;
sessionStorage.holder ??= crypto.getRandomValues(new Uint32Array(3)).join("_");
export const tab = () => ({ reader: sessionStorage.reader, holder: sessionStorage.holder, mode: $("mode").value });

// `status` is 0 if no answer came, in which case the server may or may not have acted.
class Failure extends Error {
  constructor(message, status, revision) {
    super(message);
    Object.assign(this, { status, revision });
  }
}

// Resolves to the response, with its whole content as `data`: an object for JSON, or else a blob.
export async function request(route, { query = {}, body, seconds = SECONDS_TO_WAIT } = {}) {
  const headers = { "Content-Type": "application/json" };
  if (sessionStorage.token) headers.Authorization = `Bearer ${sessionStorage.token}`;
  const options = { headers, keepalive: route === "view/hold", signal: AbortSignal.timeout(1000 * seconds) };
  if (body) Object.assign(options, { method: "POST", body: JSON.stringify(body) });
  let response;
  try {
    response = await fetch(`${route}?${new URLSearchParams(query)}`, options);
    response.data = await (response.headers.get("content-type") === "application/json"
      ? response.json()
      : response.blob());
  } catch {
    throw new Failure("The server did not answer. Check that it runs, and your connection.", 0);
  }
  if (response.ok) return response;
  const { detail = `The server answered with error ${response.status}.`, revision } = response.data;
  throw new Failure(detail, response.status, revision);
}

export const get = async (route, query) => (await request(route, { query })).data;
export const post = async (route, body, seconds) => (await request(route, { body, seconds })).data;

// The reader's name and the server's token. The form lies over the page, so no answer is lost to it.

import { get } from "./api.js";
import { $ } from "./dom.js";

function showProblem(text) {
  $("login-problem").textContent = text;
  $("login-problem").hidden = !text;
}

async function tryForm() {
  const [reader, token] = [$("reader-name").value.trim(), $("token").value.trim()];
  const odd = /[^!-~]/u.exec(token);
  if (odd)
    return `A token cannot hold “${odd[0]}”. Mail and word processors change hyphens: copy it from the terminal.`;
  if (token) sessionStorage.token = token;
  try {
    await get("view/worklist", { reader });
  } catch (error) {
    if (error.status !== 401) return error.message;
    $("token-field").hidden = false;
    $("token").select();
    return token ? "That is not this server's token. Copy it again from whoever started the server." : error.message;
  }
  sessionStorage.reader = localStorage.reader = reader;
  return "";
}

// Resolves once the server has accepted the name and the token.
export function logIn(needsToken, problem = "") {
  $("reader-name").value = sessionStorage.reader ?? localStorage.reader ?? "";
  $("reader-name").readOnly = $("blind-field").hidden = Boolean(sessionStorage.reader);
  $("token").value = "";
  $("token-field").hidden = !needsToken;
  showProblem(problem);
  $("login").showModal();
  if (needsToken && $("reader-name").value) $("token").focus();
  return new Promise((resolve) => {
    $("login").onclose = () => $("login").showModal(); // where Escape closes it in spite of `closedby`
    $("login").onsubmit = async (event) => {
      event.preventDefault();
      showProblem("");
      const found = await tryForm();
      if (found) return showProblem(found);
      $("login").onclose = null;
      $("login").close();
      resolve();
    };
  });
}

export async function ensureLogin() {
  if (/[^!-~]/.test(sessionStorage.token ?? "")) delete sessionStorage.token; // no request could bear it
  const needsToken = await get("view/progress").then(
    () => false,
    (error) => error.status === 401,
  );
  if (needsToken || !sessionStorage.reader) await logIn(needsToken);
}

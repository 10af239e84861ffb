// Buttons, keys and the start.

import { $, linkedImage } from "./dom.js";
import { ensureLogin } from "./login.js";
import { showOverview, showProgress } from "./overview.js";
import { viewing } from "./panes.js";
import { act, back, leave, open, openNext, retrain, saveAndNext, sheet } from "./reading.js";
import { showWorklist } from "./worklist.js";

// The page starts afresh, so that no answer or suggestion passes from one reader to the next.
function changeReader() {
  delete sessionStorage.reader;
  delete sessionStorage.mode;
  location.replace(location.pathname);
}

async function changeMode() {
  sessionStorage.mode = $("mode").value;
  $("mode").blur();
  await openNext();
}

const ACTIONS = {
  ...viewing,
  accept: () => sheet?.acceptSuggestions(),
  rest: () => sheet?.answerOthersNo(),
  save: () => act(saveAndNext),
  next: () => act(() => leave(openNext)),
  back: () => act(back),
  retrain: () => act(retrain),
  reader: () => act(() => leave(changeReader)),
  overview: () => act(showOverview),
  list: showWorklist,
  help: () => $("keys").showModal(),
};
const KEYS = {
  enter: "save",
  a: "accept",
  o: "rest",
  n: "next",
  b: "back",
  r: "retrain",
  w: "list",
  l: "overview",
  "?": "help",
  "+": "zoom-in",
  "=": "zoom-in",
  "-": "zoom-out",
  z: "actual",
  i: "invert",
  f: "reset",
  h: "nextMap",
  s: "nextRelated",
};
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

for (const [id, action] of Object.entries(ACTIONS)) $(id)?.addEventListener("click", () => action());
$("mode").onchange = () => act(() => leave(changeMode)).then(() => ($("mode").value = sessionStorage.mode));
window.onhashchange = () => {
  const image = linkedImage();
  if (image) act(() => leave(() => open(image)));
};
// After a click, Enter saves and the arrows pan. They must not press that control again.
document.addEventListener(
  "click",
  (event) => {
    if (event.detail && !event.target.closest("dialog, select")) document.activeElement.blur();
  },
  true,
);

document.onkeydown = (event) => {
  const within = (selector) => event.target.closest(selector);
  if (document.querySelector("dialog[open]") || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "Enter" && within("button, a, summary")) return;
  // The top row counts with Shift and in any layout. The number pad counts only while it types digits.
  const digit = /^Digit(\d)$/.exec(event.code) ?? /^(\d)$/.exec(event.key);
  const action = KEYS[event.key.toLowerCase()];
  if (event.key in ARROWS && !within("input, select")) viewing.arrow(ARROWS[event.key], event.shiftKey);
  else if (event.key === "Escape") document.activeElement.blur();
  else if (event.repeat && !action?.startsWith("zoom")) return;
  else if (digit) sheet?.pressDigit(Number(digit[1]), event.shiftKey);
  else if (action) ACTIONS[action]();
  else return;
  event.preventDefault();
};

await ensureLogin();
$("mode").value = sessionStorage.mode ??= $("blind").checked ? "blind" : "epistemic";
$("reader").textContent = `Reader: ${sessionStorage.reader}`;
document.body.ariaBusy = "false";
await act(async () => {
  await showProgress();
  await (linkedImage() ? open(linkedImage()) : openNext());
});

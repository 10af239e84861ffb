// Opening, saving and leaving an image. Nothing is saved that the reader did not choose, or dropped unasked.

import { post, tab } from "./api.js";
import { $, element, linkTo, readerName, say } from "./dom.js";
import { logIn } from "./login.js";
import { showProgress, tables } from "./overview.js";
import { showCase } from "./panes.js";
import { loadPicture } from "./picture.js";
import { Sheet } from "./sheet.js";

export let sheet = null;
let shown = null;
let lastSave = ""; // said again if what follows the save fails
const earlier = [];
const NONE_LEFT = {
  blind: "The blind draw has no image left for you.",
  second: "No image is left that others have read and you have not seen.",
};

// One action at a time. Until it ends, answers cannot change.
export async function act(action) {
  if (document.body.ariaBusy === "true") return;
  document.body.ariaBusy = "true";
  lastSave = "";
  try {
    say("");
    await action();
  } catch (error) {
    const message = [lastSave, error.message].join(" ").trim();
    say(message, true);
    if (error.status === 401) {
      await logIn(true, `The server's token has changed. ${message}`);
      const state = sheet?.isUnsaved ? "Your answers are not saved yet: save them again." : lastSave;
      say(`The token is accepted. ${state}`, sheet?.isUnsaved);
    }
  } finally {
    if (shown) history.replaceState(null, "", linkTo(shown.image));
    document.body.ariaBusy = "false";
  }
}

function notices({ novel, blind, reserved, seen_before, also_open }) {
  return [
    also_open.length && `${also_open.map(readerName).join(" and ")} also has this image open.`,
    novel && "This image is unlike those that the model was trained on.",
    reserved &&
      "This image is reserved for blind reading. Suggestions and others' answers stay hidden until you have saved yours.",
    blind && seen_before && "You have seen suggestions for this image, so a new answer does not count as blind.",
  ].filter(Boolean);
}

// Without an image, the next one. The page changes only once everything has arrived. Returns whether there was one.
export async function open(image, remember = true) {
  const next = await post("view/case", { ...tab(), image });
  if (!next) return false;
  const picture = await loadPicture({ image: next.image, picture: next.picture });
  if (remember && shown && shown.image !== next.image) earlier.push(shown.image);
  shown = next;
  sheet = new Sheet(next.questions);
  showCase(next, picture);
  $("notice").textContent = notices(next).join("\n");
  $("notice").hidden = !$("notice").textContent;
  $("finished").hidden = true;
  $("sheet").scrollTop = 0;
  return true;
}

export async function openNext() {
  const found = await open();
  const { labelled, total } = await showProgress();
  if (found) return;
  const why =
    NONE_LEFT[tab().mode] ??
    (labelled < total ? "The remaining images are open elsewhere. The worklist has them." : "Every image is labelled.");
  $("finished").replaceChildren(element("h2", {}, why), ...tables());
  $("finished").hidden = false;
  $("finished").scrollIntoView();
}

function notSaved(error) {
  if (error.revision) {
    shown.revision = error.revision;
    sheet.forgetSaved();
    return `Not saved. ${error.message} Save again to make these your answers; other readers' are kept.`;
  }
  if (error.status && error.status < 500) return `Not saved. ${error.message}`;
  sheet.forgetSaved();
  return `Your answers may not be saved. ${error.message} They are still here, and saving again is safe.`;
}

async function save() {
  const { image, picture, revision } = shown;
  const missing = sheet.unanswered.map(({ name }) => name).join(", ");
  if (missing) throw new Error(`${image} is not saved: you have not answered ${missing}.`);
  if (!sheet.isUnsaved) return;
  const body = { ...tab(), image, picture, revision, answers: sheet.answers };
  const result = await post("view/save", body).catch((error) => {
    throw Object.assign(error, { message: notSaved(error) });
  });
  shown.revision = result.revision;
  sheet.markSaved(tab().reader);
  say((lastSave = `Saved ${image}: ${sheet.description}. ${result.warning}`.trim()), Boolean(result.warning));
}

export async function saveAndNext() {
  if (sheet) await save();
  await openNext();
}

// Does `action` unless the reader would rather stay with unsaved answers.
export async function leave(action) {
  if (sheet?.isUnsaved) {
    $("unsaved").returnValue = "stay";
    $("unsaved").showModal();
    await new Promise((resolve) => ($("unsaved").onclose = resolve));
    if ($("unsaved").returnValue === "stay") return;
    if ($("unsaved").returnValue === "save") await save();
    else sheet.discard();
  }
  await action();
}

export async function back() {
  if (!earlier.length) return say("There is no earlier image in this tab. The worklist has all of them.");
  await leave(async () => (await open(earlier.at(-1), false)) && earlier.pop());
}

export async function retrain() {
  say("Retraining…");
  const { result } = await post("train/classifier", {}, 3600);
  await showProgress();
  $("round").open = true;
  if (result.served && !result.repeated && shown && !sheet.isUnsaved) await open(shown.image);
  $("round").scrollIntoView();
  say(result.repeated ? "No label has changed since the last retraining, so it was not repeated." : result.summary);
}

setInterval(() => shown && post("view/hold", { ...tab(), image: shown.image }).catch(() => {}), 60_000);
window.onbeforeunload = (event) => {
  if (sheet?.isUnsaved) event.preventDefault();
};
window.onpagehide = () => shown && post("view/hold", tab()).catch(() => {});

// Progress, where the labels are, how readers agree, and what retraining did.

import { get } from "./api.js";
import { $, complain, element, percent, tableRow, when } from "./dom.js";

const paragraph = (...children) => element("p", {}, ...children);
const verdicts = ({ labels }) => labels.map(({ label, text }) => element("li", {}, `${label}: ${text}`));
let progress;

export async function showProgress() {
  progress = await get("view/progress");
  $("title").textContent = progress.title;
  $("progress").textContent = `${progress.labelled.toLocaleString()} of ${progress.total.toLocaleString()} labelled`;
  $("round").hidden = !progress.round;
  if (progress.round) {
    $("round").firstChild.textContent = `${when(progress.round.time)}: ${progress.round.summary}`;
    $("round").lastChild.replaceChildren(...verdicts(progress.round));
  }
  return progress;
}

async function download(name) {
  const href = URL.createObjectURL(await get("view/table", { name }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export function tables() {
  const { drawn, read } = progress.draw;
  const lines = Object.entries(progress.tables).map(([name, path]) =>
    paragraph(
      element("button", { onclick: () => download(name).catch(complain) }, `Download ${name}`),
      ` It is kept at ${path}`,
    ),
  );
  const gaps = read < drawn ? " Read the others before you use it, or the sample may be biased." : "";
  if (drawn)
    lines.push(paragraph(`The blind draw: ${read} of ${drawn} drawn images are read blind, and in blind.csv.${gaps}`));
  return lines.length ? lines : [paragraph("Nothing is labelled yet.")];
}

function agreementTable(rows) {
  if (!rows.length) return paragraph("No image has been read twice yet. Choose “second reading”.");
  const cells = rows.map(({ label, readers, images, both_blind, agreement, kappa }) =>
    tableRow([label, readers.join(" and "), images, both_blind, percent(agreement), kappa?.toFixed(2) ?? "undefined"]),
  );
  return element(
    "table",
    {},
    tableRow(["Label", "Readers", "Images", "Both blind", "Same answer", "Cohen's kappa"], "th"),
    ...cells,
  );
}

export async function showOverview() {
  const [{ round, bundle, notes }, rows] = await Promise.all([showProgress(), get("view/agreement")]);
  $("tables").replaceChildren(...tables());
  $("agreement").replaceChildren(agreementTable(rows));
  $("model").replaceChildren(
    paragraph(bundle ? `The retrained model is in use. It is kept at ${bundle}` : "The model is as it was shipped."),
    ...(round ? [paragraph(`${when(round.time)}: ${round.summary}`), element("ul", {}, ...verdicts(round))] : []),
    ...notes.map((note) => element("p", { className: "soft" }, note)),
  );
  $("summary").showModal();
}

// The list of all images, with search and filters. Each row is a link.

import { get, tab } from "./api.js";
import { $, element, linkTo, readerName, tableRow } from "./dom.js";

let page = { start: 0, size: 0 };
let latest;

async function load(start) {
  const query = (latest = { reader: tab().reader, words: $("words").value, show: $("show").value, start });
  const found = await get("view/worklist", query).catch((error) => error);
  if (query !== latest) return;
  if (found instanceof Error) return void ($("found").value = found.message);
  page = found;
  const end = start + page.rows.length;
  $("found").value = page.total ? `${start + 1}–${end} of ${page.total.toLocaleString()}` : "None";
  $("earlier").disabled = !start;
  $("later").disabled = end >= page.total;
  $("rows").replaceChildren(...page.rows.map(row));
}

function row({ image, labelled, readers, disputed }) {
  const link = element("a", { href: linkTo(image), onclick: () => $("worklist").close() }, image);
  const state = disputed ? "readers disagree" : labelled ? "labelled" : readers.length ? "partly labelled" : "";
  return tableRow([link, state, readers.map(readerName).join(", ")]);
}

export function showWorklist() {
  $("worklist").showModal();
  load(page.start);
}

$("words").oninput = $("show").onchange = () => load(0);
$("earlier").onclick = () => load(Math.max(0, page.start - page.size));
$("later").onclick = () => load(page.start + page.size);

// The image to label, another of the patient beside it, the heat map and the viewing tools.

import { get, tab } from "./api.js";
import { $, complain, element, linkTo } from "./dom.js";
import { loadPicture } from "./picture.js";
import { Viewer } from "./viewer.js";

let active, shown, mapped, compared; // the pane that the tools work on; the case; its map's label; the image beside it
const [main, beside] = ["main", "beside"].map((id) => new Viewer($(id).querySelector("canvas"), activate, showTools));
active = main;

function activate(viewer) {
  active = viewer;
  showTools(viewer);
}

function showTools({ picture }) {
  if (!picture || picture !== active.picture) return;
  $("zoom").value = `${Math.round(100 * active.scale)}%`;
  $("window").value = Math.log2(active.width);
  Object.assign($("level"), { min: picture.shade(0), max: picture.shade(picture.top), value: active.level });
  $("invert").ariaPressed = active.inverted;
}

export function showCase(next, picture) {
  const wasComparing = Boolean(compared);
  shown = next;
  $("name").textContent = next.patient ? `${next.image} · patient ${next.patient}` : next.image;
  for (const old of $("related").querySelectorAll("img")) URL.revokeObjectURL(old.src);
  $("related").replaceChildren(...next.related.map(thumbnail));
  showMap(null);
  compare(wasComparing ? next.related[0]?.image : null);
  main.show(picture);
}

function thumbnail({ image, same_study }) {
  const picture = element("img", { alt: "" });
  get("view/image", { image, small: true }).then(
    (blob) => (picture.src = URL.createObjectURL(blob)),
    () => {},
  );
  const onclick = () => compare(image === compared ? null : image);
  const words = element("small", {}, same_study ? "same study" : "same patient");
  return element("button", { title: image, ariaLabel: `Compare with ${image}`, onclick }, picture, words);
}

async function compare(image) {
  compared = image;
  $("beside").hidden = !image;
  for (const button of $("related").children) button.ariaPressed = button.title === image;
  beside.show(null);
  activate(main);
  if (!image) return;
  Object.assign($("beside-name"), { textContent: image, href: linkTo(image) });
  const picture = await loadPicture({ image }).catch(complain);
  if (compared === image) beside.show(picture);
}

export async function showMap(label) {
  const asked = (mapped = label === mapped?.label ? null : label && { label });
  for (const button of document.querySelectorAll("[data-map]"))
    button.ariaPressed = button.dataset.map === asked?.label;
  main.set({ map: null });
  $("map-note").hidden = !asked;
  if (!asked) return;
  $("map-note").textContent = `Working out the map for ${label}…`;
  try {
    const query = { image: shown.image, picture: shown.picture, label, reader: tab().reader };
    const map = await createImageBitmap(await get("view/map", query));
    if (mapped !== asked) return;
    main.set({ map });
    $("map-note").textContent =
      `Where the model finds evidence for ${label}. The map fades below the threshold, and outlines no lesion.`;
  } catch (error) {
    if (mapped === asked) $("map-note").textContent = `No map for ${label}. ${error.message}`;
  }
}

const after = (list, item) => list[list.indexOf(item) + 1] ?? null;
const maps = () => [...document.querySelectorAll("[data-map]")].map((button) => button.dataset.map);
const STEP = 80;

export const viewing = {
  "zoom-in": () => active.zoom(Math.SQRT2),
  "zoom-out": () => active.zoom(Math.SQRT1_2),
  actual: () => active.toggleActualSize(),
  invert: () => active.set({ inverted: !active.inverted }),
  reset: () => active.reset(),
  nextMap: () => showMap(after(maps(), mapped?.label)),
  nextRelated: () => compare(after(shown?.related.map(({ image }) => image) ?? [], compared)),
  arrow: ([x, y], windowing) => (windowing ? active.adjust(x / 4, y / 16) : active.pan([-x * STEP, -y * STEP])),
};
$("window").oninput = () => active.set({ width: 2 ** $("window").valueAsNumber });
$("level").oninput = () => active.set({ level: $("level").valueAsNumber });

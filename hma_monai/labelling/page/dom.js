// Small helpers. Users' text reaches the page only as text.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child || child === 0));
  return made;
}

export const tableRow = (cells, tag = "td") => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
export const percent = (share) => `${(100 * share).toFixed(share < 0.0995 ? 1 : 0)}%`;
export const when = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
export const readerName = (reader) => reader || "no name";
export const linkTo = (image) => `#${new URLSearchParams({ image })}`;
export const linkedImage = () => new URLSearchParams(location.hash.slice(1)).get("image");

export function say(text, warning = false) {
  $("status").textContent = text;
  $("status").className = warning ? "warning" : "";
}

export const complain = (error) => say(error.message, true);

// Elements and numbers. Strings only ever become text nodes, so nothing that a person or a model wrote is markup.

export function make(tag, properties = {}, ...children) {
  const { style, ...rest } = properties;
  const element = Object.assign(document.createElement(tag), rest);
  Object.assign(element.style, style);
  element.append(...children);
  return element;
}

export const card = (title, ...children) =>
  make("section", { className: "card" }, ...(title ? [make("h2", {}, title)] : []), ...children);

export const faint = (text) => make("p", { className: "faint" }, text);

export const figure = (value, label) => make("div", {}, make("b", {}, value), faint(label));

export const dot = (className, background = "") => make("span", { className: `dot ${className}`, style: { background } });

export const track = (share, background = "") =>
  make("div", { className: "track" }, make("div", { style: { width: `${100 * share}%`, background } }));

const hues = new Map();

export function colourOf(name) {
  if (!hues.has(name)) hues.set(name, (205 + 137.5 * hues.size) % 360);
  return `hsl(${hues.get(name)} 62% var(--lightness))`;
}

export const count = (value) => value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });

export const speed = (value) => value.toLocaleString("en", value < 10 ? { maximumSignificantDigits: 2 } : { maximumFractionDigits: 0 });

export function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log10(Math.max(1e3, bytes)) / 3) - 1);
  return `${speed(bytes / 1000 ** (power + 1))}\u00a0${"KMGT"[power]}B`;
}

export function duration(seconds) {
  const [name, length] = [["days", 86400], ["h", 3600], ["min", 60]].find(([, one]) => seconds >= 2 * one) ?? ["s", 1];
  return `${Math.round(seconds / length)} ${name}`;
}

export const LIMITS = { disk: "Disk", ram: "RAM", vram: "VRAM", pcie: "PCIe", compute: "Compute", network: "Network", pool: "The pool" };

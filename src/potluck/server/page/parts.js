// Elements and numbers. Strings only ever become text nodes, so nothing that a person or a model wrote is markup.

export function make(tag, properties = {}, ...children) {
  const { style, ...rest } = properties;
  const element = Object.assign(document.createElement(tag), rest);
  Object.assign(element.style, style);
  element.append(...children);
  return element;
}

// Leaves a text that has not changed alone, so that it stays selected and is not read aloud again.
export function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export const card = (title, ...children) =>
  make("section", { className: "card" }, ...(title ? [make("h2", {}, title)] : []), ...children);

export const faint = (text) => make("p", { className: "faint" }, text);

export const figure = (value, label) => make("div", {}, make("b", {}, value), faint(label));

export const dot = (className, backgroundColor = "") => make("span", { className: `dot ${className}`, style: { backgroundColor } });

export const track = (share, background = "") =>
  make("div", { className: "track" }, make("div", { style: { width: `${100 * share}%`, background } }));

const hues = new Map();

export function colourOf(name) {
  if (!hues.has(name)) hues.set(name, (205 + 137.5 * hues.size) % 360);
  return `hsl(${hues.get(name)} 62% var(--lightness))`;
}

export const count = (value) => value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });

export const speed = (value) => value.toLocaleString("en", value < 10 ? { maximumSignificantDigits: 2 } : { maximumFractionDigits: 0 });

const [KIB, MIB, GIB] = [2 ** 10, 2 ** 20, 2 ** 30];

// As the terminal writes it: `format_size` in units.py.
export function size(bytes) {
  function written(unit, name, decimals = 0) {
    const digits = { minimumFractionDigits: decimals, maximumFractionDigits: decimals, roundingMode: "halfEven" };
    return `${(bytes / unit).toLocaleString("en", { ...digits, useGrouping: false })}\u00a0${name}`;
  }
  if (bytes < KIB) return written(1, "B");
  if (bytes < MIB) return written(KIB, "KiB");
  if (bytes % GIB === 0) return written(GIB, "GiB");
  return bytes < 10 * GIB || bytes % MIB === 0 ? written(MIB, "MiB") : written(GIB, "GiB", 1);
}

export function duration(seconds) {
  const [name, length] = [["days", 86400], ["h", 3600], ["min", 60]].find(([, one]) => seconds >= 2 * one) ?? ["s", 1];
  return `${Math.round(seconds / length)} ${name}`;
}

export const LIMITS = { disk: "Disk", ram: "RAM", vram: "VRAM", pcie: "PCIe", compute: "Compute", network: "Network", pool: "The pool" };

// A model as a bar for each layer, coloured by where its weights are.

import { card, colourOf, dot, faint, make, size } from "./parts.js";

const PLACES = { vram: "VRAM", ram: "RAM", disk: "read from disk" };

function label({ kind, name, bytes }) {
  if (kind === "member") return bytes ? `memory of ${name}` : name;
  if (kind === "disk" && name) return `read from the disk of ${name}`;
  return name ? `${PLACES[kind]} of ${name}` : PLACES[kind];
}

// A member's disk has that member's colour, with the disk's stripes.
const colour = ({ kind, name }) => (name && kind !== "vram" ? colourOf(name) : "");

function bar(homes, name, className) {
  const parts = homes.map((home) =>
    make("div", {
      className: `${home.kind} ${home.pending ? "pending" : ""}`,
      style: { flex: `${home.bytes || 1} 0 0`, backgroundColor: colour(home) },
    }),
  );
  return make("div", { className, title: `${name}: ${homes.map(label).join(", ") || "nowhere yet"}` }, ...parts);
}

export function layersCard() {
  const bars = make("div", { className: "layers", role: "img" });
  const ends = make("div", { className: "ends" });
  const legend = make("div", { className: "legend" });
  let shown;

  function update(layers, head, busy) {
    bars.classList.toggle("busy", Boolean(busy));
    const wanted = JSON.stringify([layers, head]);
    if (wanted === shown) return;
    shown = wanted;
    bars.replaceChildren(...layers.map((homes, index) => bar(homes, `Layer ${index}`, "layer")));
    bars.classList.toggle("many", layers.length > 48);
    if (head) bars.append(bar(head, "The head", "layer head"));
    ends.replaceChildren(faint("layer 0"), faint(`layer ${layers.length - 1}${head ? ", and the head" : ""}`));
    const totals = new Map();
    for (const home of [...layers.flat(), ...(head ?? [])]) {
      const key = `${home.kind} ${home.name}`;
      totals.set(key, { ...home, bytes: (totals.get(key)?.bytes ?? 0) + (home.bytes ?? 0) });
    }
    const entries = [...totals.values()].map((home) => {
      const mark = dot(home.kind, colour(home));
      return make("span", {}, mark, make("bdi", {}, label(home)), home.bytes ? `, ${size(Math.round(home.bytes))}` : "");
    });
    legend.replaceChildren(...entries);
    bars.ariaLabel = `${layers.length} layers: ${entries.map((entry) => entry.textContent).join("; ")}`;
  }
  return { element: card("Where the layers are", bars, ends, legend), update };
}

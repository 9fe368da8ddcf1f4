// Under `host`: the members and their layers.

import { layersCard } from "./layers.js";
import { card, colourOf, dot, faint, figure, LIMITS, make, size, speed, track } from "./parts.js";

// A member reports its bytes for all its layers together, and pages them evenly.
function homesIn({ name, state, layers, resident_bytes: resident = 0, paged_bytes: paged = 0 }) {
  const pending = Boolean(state) && state !== "ready";
  const home = (kind, bytes) => ({ kind, name, pending, bytes: bytes / layers.length });
  return [...(resident || !paged ? [home("member", resident)] : []), ...(paged ? [home("disk", paged)] : [])];
}

export const homesOf = (members, count) =>
  Array.from({ length: count }, (_, layer) => members.filter((member) => member.layers.includes(layer)).flatMap(homesIn));

export const notReady = (problem) => `Not ready: ${problem.replaceAll("`", "").replace("this invite", "the host's invite")}.`;

export function person(name, state, share, ...lines) {
  const colour = colourOf(name);
  const heading = make("div", { className: "row" }, dot("", colour), make("b", { title: name }, name), faint(state));
  return make("li", { className: ["away", "dropped"].includes(state) ? "away" : "" }, heading, track(share, colour), ...lines.map(faint));
}

function member(one, count) {
  const { layers, resident_bytes: resident, paged_bytes: paged } = one;
  const span = layers.length > 1 ? `Layers ${layers[0]}–${layers.at(-1)}` : `Layer ${layers[0]}`;
  const lines = [layers.length ? `${span}: ${layers.length} of ${count}` : "No layers"];
  if (resident || paged) lines.push(`${size(resident)} in memory, ${paged ? size(paged) : "nothing"} read from disk`);
  lines.push(`Offers ${size(one.room_bytes)} for weights`, `${Math.ceil(1000 * one.round_trip_s)} ms from the host`);
  return person(one.name, one.state, layers.length / count, ...lines);
}

function explain({ joining, problem }) {
  if (joining) return `${joining === 1 ? "A machine is" : `${joining} machines are`} joining.`;
  return problem && notReady(problem);
}

export function poolView(root) {
  const [figures, words, layers] = [make("div", { className: "figures" }), faint(""), layersCard()];
  const people = make("ul", { className: "people" });
  const members = card("Who is at the table", people);
  return (state) => {
    if (!root.firstChild) root.append(card("", figures, words), layers.element, members);
    const present = state.members.filter((one) => one.state !== "away");
    const room = present.reduce((sum, one) => sum + one.room_bytes, 0);
    figures.replaceChildren(
      figure(`${present.length}`, present.length === 1 ? "member" : "members"),
      figure(room ? size(room) : "–", `of memory pooled, for a ${size(state.model_bytes)} model`),
      figure(state.tokens_per_s ? speed(state.tokens_per_s) : "–", "tokens a second, roughly"),
      figure(LIMITS[state.limited_by] ?? "–", "sets the pace"),
      figure(`${state.clients}`, state.clients === 1 ? "client" : "clients"),
    );
    words.textContent = explain(state);
    layers.update(homesOf(state.members, state.layer_count), null, state.clients && state.ready && !state.lost);
    people.replaceChildren(...state.members.map((one) => member(one, state.layer_count)));
    members.hidden = !state.members.length;
    if (state.lost) return null;
    if (state.ready) return { status: state.training ? "Training" : "Ready" };
    const away = state.members.filter((one) => one.state === "away").map((one) => one.name);
    if (away.length) return { status: "Not ready", trouble: notReady(`${away.join(", ")} stopped answering`) };
    return { status: state.members.length || state.joining ? "Loading" : "Waiting" };
  };
}

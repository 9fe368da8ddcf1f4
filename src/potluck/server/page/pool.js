// Under `host`: the members and their layers.

import { layersCard } from "./layers.js";
import { card, colourOf, dot, faint, figure, LIMITS, make, size, speed, track } from "./parts.js";

export function homesOf(members, count) {
  return Array.from({ length: count }, (_, layer) =>
    members
      .filter((member) => member.layers.includes(layer))
      .map(({ name, state }) => ({ kind: "member", name, pending: Boolean(state) && state !== "ready" })),
  );
}

export function person(name, state, share, words) {
  const colour = colourOf(name);
  const heading = make("div", { className: "row" }, dot("", colour), make("b", { title: name }, name), faint(state));
  return make("li", { className: ["away", "dropped"].includes(state) ? "away" : "" }, heading, track(share, colour), faint(words));
}

function member({ name, state, layers, room_bytes: room, round_trip_s: trip }, count) {
  const held = layers.length ? `Layers ${layers[0]}–${layers.at(-1)}` : "No layers";
  return person(name, state, layers.length / count, `${held} · ${size(room)} · ${Math.ceil(1000 * trip)} ms`);
}

function explain({ joining, problem }) {
  if (joining) return `${joining === 1 ? "A machine is" : `${joining} machines are`} joining.`;
  return problem && `Not ready: ${problem.replaceAll("`", "").replace("this invite", "the host's invite")}.`;
}

export function poolView(root) {
  const [figures, words, layers] = [make("div", { className: "figures" }), faint(""), layersCard()];
  const people = make("ul", { className: "people" });
  const members = card("Who is at the table", people);
  return (state) => {
    if (!root.firstChild) root.append(card("", figures, words), layers.element, members);
    const room = state.members.reduce((sum, one) => sum + one.room_bytes, 0);
    figures.replaceChildren(
      figure(`${state.members.length}`, state.members.length === 1 ? "member" : "members"),
      figure(room ? size(room) : "–", `pooled, for a ${size(state.model_bytes)} model`),
      figure(state.tokens_per_s ? speed(state.tokens_per_s) : "–", "tokens a second, roughly"),
      figure(LIMITS[state.limited_by] ?? "–", "sets the pace"),
      figure(`${state.clients}`, state.clients === 1 ? "client" : "clients"),
    );
    words.textContent = explain(state);
    layers.update(homesOf(state.members, state.layer_count), null, state.clients && state.ready);
    people.replaceChildren(...state.members.map((one) => member(one, state.layer_count)));
    members.hidden = !state.members.length;
    if (state.ready) return state.training ? "Training" : "Ready";
    return state.members.length || state.joining ? "Loading" : "Waiting";
  };
}

// Under `serve`: the chat, beside the speed and the layers.

import { chatCard } from "./chat.js";
import { layersCard } from "./layers.js";
import { card, faint, figure, LIMITS, make, size, speed } from "./parts.js";
import { homesOf, notReady } from "./pool.js";

function explain({ pace, drafts_from: drafts }) {
  if (!pace) return "The speed shows once there has been an answer.";
  const percent = (share) => `${Math.round(100 * share)}%`;
  return [
    pace.disk_share > 0.01 ? `Reading ${size(pace.read_rate)}/s, and waiting for it ${percent(pace.disk_share)} of the time.` : "",
    pace.pool_share ? `The pool takes ${percent(pace.pool_share)} of the time.` : "",
    pace.tokens_per_pass > 1.05 ? `${speed(pace.tokens_per_pass)} tokens from each pass.` : "",
    drafts ? `Drafts come from ${drafts}.` : "",
  ].join(" ").trim();
}

export function serveView(root) {
  const [figures, words, layers, chat] = [make("div", { className: "figures" }), faint(""), layersCard(), chatCard()];
  return (state) => {
    if (!root.firstChild) {
      root.append(make("div", { className: "stack" }, card("", figures, words), layers.element), chat.element);
      chat.restore();
    }
    figures.replaceChildren(
      figure(state.pace ? speed(state.pace.tokens_per_s) : "–", "tokens a second"),
      figure(LIMITS[state.pace?.limited_by] ?? "–", "sets the pace"),
      figure(size(state.ram_bytes), `of RAM, for a ${size(state.model_bytes)} model`),
    );
    words.textContent = explain(state);
    const homes = state.members ? homesOf(state.members, state.layers.length) : state.layers;
    layers.update(homes, state.head, state.active && !state.lost && !state.problem);
    chat.update(state.chats);
    if (state.lost) return null;
    if (state.problem) return { status: "Not ready", trouble: notReady(state.problem) };
    const asked = state.active + state.waiting;
    if (!asked) return { status: "Ready" };
    return { status: asked > 1 ? `Answering ${asked} requests` : "Answering" };
  };
}

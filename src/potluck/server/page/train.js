// Under `train --web`: the loss, and the volunteers' shares or the pool's layers.

import { lossChart } from "./chart.js";
import { layersCard } from "./layers.js";
import { card, count, dot, duration, faint, figure, make, speed, track } from "./parts.js";
import { homesOf, notReady, person } from "./pool.js";

const STOPPED = "The run has stopped, or cannot be reached. The same command goes on from its last save.";

function volunteer({ name, state, tokens, updates }, total, most) {
  const words = `${Math.round((100 * tokens) / (total || 1))}% · ${count(tokens)} tokens · ${updates} update${updates === 1 ? "" : "s"}`;
  // With many volunteers, true shares would be too small to see.
  return person(name, state, tokens / (Math.min(total, 4 * most) || 1), words);
}

export function trainView(root) {
  const [top, chart, layers, people] = [card(""), lossChart(), layersCard(), make("ul", { className: "people" })];
  const entries = [make("span", {}, dot("trained"), "training"), make("span", {}, dot("held"), "held out")];
  const contributors = card("Who brought what", people);
  const losses = card("Loss", chart.element, make("div", { className: "legend" }, ...entries));
  return (state) => {
    if (!root.firstChild) root.append(top, losses, layers.element, contributors);
    const { done, curves, volunteers = [], members } = state;
    const steps = state.waiting && !done ? 0 : state.steps; // the number of rounds is known once the first is planned
    const unit = state.volunteers ? "round" : "step";
    const loss = (curves.held.at(-1) ?? curves.trained.at(-1))?.[1];
    const figures = [
      figure(loss?.toFixed(3) ?? "–", curves.held.length ? "held-out loss" : "loss"),
      figure(done.toLocaleString("en"), steps ? `of ${steps.toLocaleString("en")} ${unit}${steps === 1 ? "" : "s"}` : `${unit}s`),
      figure(state.tokens_per_s ? speed(state.tokens_per_s) : "–", "tokens a second"),
      figure(count(state.tokens), "tokens so far"),
    ];
    const goes = !state.finished && !state.lost;
    if (goes) figures.push(figure(state.step_s && steps > done && !state.waiting ? duration((steps - done) * state.step_s) : "–", "to go"));
    top.replaceChildren(make("div", { className: "figures" }, ...figures), track(steps ? done / steps : 0));
    chart.update(curves, Math.max(1, steps, done));
    entries[1].hidden = !curves.held.length;
    layers.element.hidden = !members?.length;
    if (members?.length) layers.update(homesOf(members, members.at(-1).layers.at(-1) + 1), null, goes);
    const total = volunteers.reduce((sum, one) => sum + one.tokens, 0);
    people.replaceChildren(...volunteers.map((one) => volunteer(one, total, volunteers[0].tokens)));
    if (!volunteers.length) people.append(make("li", {}, faint("Nobody has joined yet.")));
    contributors.hidden = !state.volunteers;
    if (state.finished) return { status: "Finished" };
    if (state.lost === "gone") return { status: "Stopped", trouble: STOPPED };
    if (state.lost) return null;
    if (state.problem) return { status: "Waiting", trouble: notReady(state.problem) };
    if (state.waiting) return { status: "Waiting" };
    return { status: steps ? "Training" : "Starting" };
  };
}

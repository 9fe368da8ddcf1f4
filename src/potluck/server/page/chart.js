// Losses against steps.

import { count } from "./parts.js";

const [LEFT, RIGHT, TOP, BOTTOM] = [44, 14, 10, 24];

function draw(tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(text);
  return element;
}

// Round numbers, from at most `low` to at least `high`.
function ticks(low, high, least) {
  const rough = Math.max((high - low) / 5, least);
  const gap = [1, 2, 5, 10].map((size) => size * 10 ** Math.floor(Math.log10(rough))).find((size) => size >= rough);
  const first = Math.floor(low / gap);
  const length = Math.max(2, Math.ceil(high / gap) - first + 1);
  return Array.from({ length }, (_, index) => Number((gap * (first + index)).toPrecision(8)));
}

export function lossChart() {
  const element = draw("svg", { class: "chart", role: "img", "aria-label": "The loss at each step" });
  let [curves, steps] = [{}, 1];

  function redraw() {
    const { width, height } = element.getBoundingClientRect();
    const losses = Object.values(curves).flat().map(([, loss]) => loss);
    if (!losses.length) return element.replaceChildren(draw("text", { x: "50%", y: "50%", "text-anchor": "middle" }, "No loss yet"));
    const up = ticks(Math.min(...losses), Math.max(...losses), 1e-3);
    const x = (step) => LEFT + (step / steps) * (width - LEFT - RIGHT);
    const y = (loss) => TOP + ((up.at(-1) - loss) / (up.at(-1) - up[0])) * (height - TOP - BOTTOM);
    element.replaceChildren(
      ...up.flatMap((loss) => [
        draw("line", { x1: LEFT, x2: width - RIGHT, y1: y(loss), y2: y(loss) }),
        draw("text", { x: LEFT - 8, y: y(loss) + 4, "text-anchor": "end" }, `${loss}`),
      ]),
      ...ticks(0, steps, 1)
        .filter((step) => step <= steps)
        .map((step) => draw("text", { x: x(step), y: height - 4, "text-anchor": "middle" }, count(step))),
      ...Object.entries(curves).flatMap(([name, points]) => [
        draw("polyline", { class: name, points: points.map(([step, loss]) => `${x(step)},${y(loss)}`).join(" ") }),
        ...points.slice(points.length > 20 ? -1 : 0).map(([step, loss]) => draw("circle", { class: name, cx: x(step), cy: y(loss), r: 3 })),
      ]),
    );
  }

  function update(...latest) {
    [curves, steps] = latest;
    redraw();
  }
  new ResizeObserver(redraw).observe(element);
  return { element, update };
}

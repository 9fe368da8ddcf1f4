// A growing text, drawn as Markdown. The server makes the HTML, in which the text's own markup is escaped.
// Whatever it has not drawn yet, or cannot, is shown as it is.

import { copyButton } from "./copy.js";
import { make } from "./parts.js";
import { ask } from "./server.js";

const PATIENCE_MS = 15_000;
const LEAST_REST_MS = 250;
const REST_FACTOR = 30; // times as long as a request took, as rendering takes the processor from the model

async function fetchBlocks(text) {
  try {
    const response = await ask("page/markdown", { method: "POST", body: text, signal: AbortSignal.timeout(PATIENCE_MS) });
    return response.ok ? [...make("template", { innerHTML: (await response.json()).html }).content.children] : null;
  } catch {
    return null;
  }
}

function withCopyButtons(block) {
  const holder = make("div", {}, block);
  for (const code of holder.querySelectorAll("pre")) {
    code.firstChild.textContent = code.textContent.replace(/\n$/, "");
    const frame = make("div", { className: "code" }, copyButton("Copy the code", () => code.textContent));
    code.replaceWith(frame);
    frame.append(code);
  }
  return holder.firstChild;
}

function lastLeaf(element) {
  const child = element.lastElementChild;
  return child?.matches("p, ul, ol, li, blockquote, h1, h2, h3, h4, h5, h6, .code, pre, pre > code") ? lastLeaf(child) : element;
}

// `changing` makes a change to the page, so that its caller can keep the end in view.
export function markdown(changing) {
  const element = make("div", { className: "markdown" });
  const tail = make("span", { className: "tail" });
  let [text, drawn, asked, sources] = ["", "", "", []];
  let busy, complete, wake;

  function showTail() {
    tail.textContent = text === drawn ? "" : text.slice(drawn.trimEnd().length);
    if (!tail.textContent) tail.remove();
    else if (!tail.parentNode) lastLeaf(element).append(tail);
  }

  // Blocks that have not changed stay, with what is selected in them.
  function place(blocks) {
    const earlier = sources;
    sources = blocks.map((block) => block.outerHTML);
    let same = 0;
    while (same < sources.length && sources[same] === earlier[same]) same++;
    tail.remove();
    for (const child of [...element.children].slice(same)) child.remove();
    element.append(...blocks.slice(same).map(withCopyButtons));
    showTail();
  }

  async function draw() {
    busy = true;
    while (asked !== text) {
      asked = text;
      const started = performance.now();
      const blocks = await fetchBlocks(asked);
      if (blocks) {
        drawn = asked;
        changing(() => place(blocks));
      }
      const rest = Math.max(LEAST_REST_MS, REST_FACTOR * (performance.now() - started));
      if (!complete) await new Promise((resolve) => setTimeout((wake = resolve), rest));
    }
    busy = false;
  }

  function update(longer, isComplete) {
    [text, complete] = [longer, isComplete];
    showTail();
    if (complete) wake?.();
    if (!busy) draw();
  }
  return { element, update };
}

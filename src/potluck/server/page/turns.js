// A conversation on the screen. An exchange is { question, reasoning, content, note }.

import { copyButton } from "./copy.js";
import { markdown } from "./markdown.js";
import { faint, make, write } from "./parts.js";

const NEAR_THE_END_PX = 60;

export function turnList() {
  const element = make("div", { className: "turns", role: "log" });
  const toEnd = () => (element.scrollTop = element.scrollHeight);

  // Keeps the end in view, unless the reader has scrolled away from it.
  function changing(change) {
    const follows = element.scrollHeight - element.scrollTop - element.clientHeight < NEAR_THE_END_PX;
    change();
    if (follows) toEnd();
  }

  function add(exchange) {
    const [summary, thoughts, body, note] = [make("summary"), make("p"), markdown(changing), faint("")];
    const reasoning = make("details", {}, summary, thoughts);
    const footer = make("div", { className: "row footer" }, copyButton("Copy the answer", () => exchange.content), note);
    const question = make("div", { className: "turn user" }, exchange.question);
    const reply = make("div", { className: "turn assistant" }, reasoning, body.element, footer);

    function update(complete) {
      changing(() => {
        reply.classList.toggle("waiting", !exchange.content && !exchange.reasoning);
        reasoning.hidden = !exchange.reasoning.trim();
        write(summary, complete || exchange.content ? "Reasoning" : "Reasoning…");
        thoughts.append(exchange.reasoning.trimStart().slice(thoughts.textContent.length));
        thoughts.normalize();
        body.update(exchange.content, complete);
        footer.hidden = !complete;
        footer.firstChild.hidden = !exchange.content;
        write(note, exchange.note);
      });
    }
    element.append(question, reply);
    update(false);
    toEnd();
    return { update, remove: () => [question, reply].forEach((turn) => turn.remove()) };
  }

  function show(exchanges) {
    element.replaceChildren();
    for (const exchange of exchanges) add(exchange).update(true);
  }
  return { element, add, show, changing };
}

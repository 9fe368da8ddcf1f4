// A conversation, through the same routes that apps use. A model without a chat template continues the text instead.

import { faint, make } from "./parts.js";
import { events } from "./server.js";

const CONTINUED_TOKENS = 256;
const MARKED = /(`[^`\n]+`|\*\*[^*\n]+\*\*|^#{1,6} .+)/m;

// The Markdown that is hard to read as it is: code, bold words and headings.
function formatted(text) {
  const mark = (part) =>
    part[0] === "`" ? make("code", {}, part.slice(1, -1)) : make("b", {}, part.replace(/^#+ |\*\*/g, ""));
  const prose = (part) => part.split(MARKED).map((piece, index) => (index % 2 ? mark(piece) : piece));
  return text.split(/^```.*\n?/m).flatMap((part, index) => (index % 2 ? make("pre", {}, part) : prose(part)));
}

export function chatCard() {
  const turns = make("div", { className: "turns", role: "log" });
  const input = make("textarea", { rows: 1, ariaLabel: "Message", placeholder: "Ask anything" });
  const send = make("button", {}, "Send");
  const clear = make("button", { type: "button", className: "plain" }, "Clear");
  const form = make("form", { className: "row" }, input, send, clear);
  let messages = [];
  let chats = true;
  let running = null;

  async function answer(text) {
    const earlier = messages;
    const asked = { role: "user", content: text };
    const [question, reply] = ["user", "assistant"].map((role) => make("div", { className: `turn ${role}` }));
    const request = chats
      ? ["v1/chat/completions", { messages: [...earlier, asked] }]
      : ["v1/completions", { prompt: text, max_tokens: CONTINUED_TOKENS }];
    let content = "";
    question.append(text);
    turns.append(question, reply);
    turns.scrollTop = turns.scrollHeight;
    running = new AbortController();
    send.textContent = "Stop";
    try {
      for await (const { choices: [choice] } of events(...request, running.signal)) {
        const follows = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 60;
        content += choice.delta?.content ?? choice.text ?? "";
        reply.replaceChildren(...formatted(content));
        if (choice.finish_reason === "length" && reply.isConnected) turns.append(faint("Cut short at the limit of tokens."));
        if (follows) turns.scrollTop = turns.scrollHeight;
      }
    } catch (error) {
      if (!running.signal.aborted) {
        turns.append(make("p", { className: "error", role: "alert" }, error.message));
        if (!content) input.value ||= text;
      }
    }
    if (content) earlier.push(asked, { role: "assistant", content });
    else reply.remove();
    running = null;
    send.textContent = "Send";
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const text = input.value;
    if (running) return running.abort();
    if (!text.trim()) return;
    input.value = "";
    answer(text);
  });
  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!running) form.requestSubmit();
  });
  clear.addEventListener("click", () => {
    running?.abort();
    messages = [];
    turns.replaceChildren();
  });

  function update(hasTemplate) {
    chats = hasTemplate;
    turns.dataset.hint = chats ? "Say something, and watch it go through the layers." : "This model continues what you write.";
  }
  return { element: make("section", { className: "card chat" }, turns, form), update };
}

// A conversation, through the same routes that apps use. A model without a chat template continues the text instead.

import { make, write } from "./parts.js";
import { events } from "./server.js";
import { recall, remember } from "./storage.js";
import { turnList } from "./turns.js";

const CONTINUED_TOKENS = 256;
const RETURNED = "Your message is back in the box.";

const isAnswered = (exchange) => Boolean(exchange.content.trim());
const hasReply = (exchange) => isAnswered(exchange) || Boolean(exchange.reasoning.trim());
const joined = (...texts) => texts.filter(Boolean).join("\n\n");

function messagesOf(exchanges, question) {
  const earlier = exchanges.filter(isAnswered).flatMap((exchange) => [
    { role: "user", content: exchange.question },
    { role: "assistant", content: exchange.content },
  ]);
  return [...earlier, { role: "user", content: question }];
}

// A click changes what these buttons do, so the second of a double click would undo the first.
function button(className, act) {
  const element = make("button", { type: "button", className });
  element.addEventListener("click", (event) => event.detail > 1 || act());
  return element;
}

export function chatCard() {
  const turns = turnList();
  const notice = make("p", { className: "notice", role: "alert" });
  const input = make("textarea", { rows: 1, ariaLabel: "Message", placeholder: "Ask anything" });
  const send = button("", () => (running ? running.stop.abort() : submit()));
  const clear = button("plain", () => (cleared.length ? undo() : clearAll()));
  const form = make("form", { className: "row" }, input, send, clear);
  const saved = recall("chat") ?? {};
  let { exchanges = [], cleared = [] } = saved;
  let chats = true;
  let running = null; // the exchange that is being answered, its turns, and its AbortController

  function tell(text, isError = false) {
    turns.changing(() => write(notice, text));
    notice.classList.toggle("error", isError);
    if (text) form.scrollIntoView({ block: "nearest" });
  }

  // An answer that is under way is saved as a reload would leave it.
  function save() {
    const cut = running ? [{ ...running.exchange, note: "Cut short by a reload." }] : [];
    const draft = joined(...cut.filter((one) => !isAnswered(one)).map((one) => one.question), input.value);
    return remember("chat", { exchanges: [...exchanges, ...cut.filter(hasReply)], cleared, draft });
  }

  function changed() {
    write(send, running ? "Stop" : "Send");
    write(clear, cleared.length ? "Undo" : "Clear");
    clear.disabled = !running && !exchanges.length && !cleared.length;
    if (!save() && !notice.textContent) tell("The browser cannot store this conversation, so a reload would lose it.");
  }

  function finish(note, error = null) {
    const { exchange, shown, stop } = running;
    running = null;
    stop.abort();
    exchange.note = note;
    shown.update(true);
    if (hasReply(exchange)) exchanges.push(exchange);
    else shown.remove();
    if (isAnswered(exchange)) {
      if (error) tell(error, true);
    } else {
      turns.changing(() => (input.value = joined(exchange.question, input.value)));
      tell(`${error ?? (note || "The answer was empty.")} ${RETURNED}`, Boolean(error));
    }
    changed();
  }

  async function answer(question) {
    const request = chats
      ? ["v1/chat/completions", { messages: messagesOf(exchanges, question) }]
      : ["v1/completions", { prompt: question, max_tokens: CONTINUED_TOKENS }];
    const exchange = { question, reasoning: "", content: "", note: "" };
    const own = (running = { exchange, shown: turns.add(exchange), stop: new AbortController() });
    own.stop.signal.addEventListener("abort", () => running === own && finish("Stopped."));
    cleared = [];
    changed();
    let note = "";
    try {
      for await (const { choices: [choice] } of events(...request, own.stop.signal)) {
        if (running !== own) return;
        exchange.reasoning += choice?.delta?.reasoning_content ?? "";
        exchange.content += choice?.delta?.content ?? choice?.text ?? "";
        if (choice?.finish_reason === "length") note = "Cut short at the limit of tokens.";
        own.shown.update(false);
      }
      if (running === own) finish(note);
    } catch (error) {
      const crowded = error.code === "context_length_exceeded" && exchanges.length;
      if (running === own) finish("Cut short.", error.message + (crowded ? " Earlier messages count too, until you clear them." : ""));
    }
  }

  function submit() {
    const question = input.value;
    if (!question.trim()) return;
    input.value = "";
    tell("");
    answer(question);
  }

  function clearAll() {
    running?.stop.abort();
    [cleared, exchanges] = [exchanges, []];
    turns.show(exchanges);
    if (cleared.length) tell("Cleared. You can undo that until you send a message.");
    changed();
  }

  function undo() {
    [exchanges, cleared] = [cleared, []];
    tell("");
    turns.show(exchanges);
    changed();
  }

  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!running) submit();
  });
  addEventListener("pagehide", save);
  document.addEventListener("visibilitychange", save); // a phone may discard a hidden tab with no other event

  function update(hasTemplate) {
    chats = hasTemplate;
    turns.element.dataset.hint = chats ? "Say something, and watch it go through the layers." : "This model continues what you write.";
  }

  // Once it is on the page, so that it can scroll.
  function restore() {
    input.value = saved.draft ?? "";
    turns.show(exchanges);
    changed();
  }
  return { element: make("section", { className: "card chat" }, turns.element, notice, form), update, restore };
}

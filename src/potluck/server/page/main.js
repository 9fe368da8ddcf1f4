// Asks for the state once a second, and hands it to the view of its kind. A view returns the words for the header.

import { poolView } from "./pool.js";
import { ask, hasKey, keepKey } from "./server.js";
import { serveView } from "./serve.js";
import { trainView } from "./train.js";

const VIEWS = { serve: serveView, pool: poolView, train: trainView };
const [root, lock, status, starting] = ["view", "lock", "status", "starting"].map((id) => document.getElementById(id));
let show, timer, finished;

function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function say(text, live = false) {
  write(status, text);
  status.classList.toggle("live", live);
}

async function poll() {
  let response, state;
  try {
    response = await ask("page/state");
    state = await response.json();
  } catch {
    if (!finished) say("Not running");
  }
  starting.hidden = !state?.loading;
  if (state) root.hidden = response.status === 401;
  if (state) lock.hidden = !root.hidden;
  if (state && root.hidden) {
    document.getElementById("wrong").hidden = !hasKey();
    return say("Locked");
  }
  clearTimeout(timer);
  timer = setTimeout(poll, 1000);
  if (!state?.kind) return;
  if (root.className !== state.kind) {
    root.className = state.kind;
    root.replaceChildren();
    show = VIEWS[state.kind](root);
  }
  const cut = state.model.lastIndexOf("/") + 1;
  write(document.getElementById("owner"), state.model.slice(0, cut));
  write(document.getElementById("model"), state.model.slice(cut));
  document.title = `${state.model} · potluck`;
  finished = state.finished;
  say(state.loading ? "Starting" : show(state), !state.loading);
}

lock.addEventListener("submit", (event) => {
  event.preventDefault();
  keepKey(document.getElementById("key").value.trim());
  poll();
});
poll();

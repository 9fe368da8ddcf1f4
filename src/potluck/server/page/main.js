// Asks for the state once a second, and hands it to the view of its kind.
// A view returns the words for the header, and a `trouble` if there is one. It gets `lost` with a state that is stale.

import { hasKey, keepKeys, takeKeyFromAddress, tryNextKey } from "./key.js";
import { write } from "./parts.js";
import { poolView } from "./pool.js";
import { ask, GONE } from "./server.js";
import { serveView } from "./serve.js";
import { trainView } from "./train.js";

const VIEWS = { serve: serveView, pool: poolView, train: trainView };
const PATIENCE_MS = 4000;
const LOSSES = {
  gone: { status: "Not running", trouble: GONE },
  frozen: { status: "Not responding", trouble: "The server is not responding. It may be suspended, or short of memory." },
};
const byId = (id) => document.getElementById(id);
let show, last, asking;

function say({ status, trouble = "" }, live = false) {
  write(byId("status"), status);
  byId("status").className = trouble ? "troubled" : live ? "live" : "";
  write(byId("trouble"), trouble);
}

function lock(locked) {
  const opening = locked && byId("lock").hidden;
  byId("view").hidden = locked;
  byId("lock").hidden = !locked;
  byId("wrong").hidden = !hasKey();
  if (opening) byId("key").focus();
  if (locked) say({ status: "Locked" });
}

function present(state) {
  const root = byId("view");
  if (root.className !== state.kind) {
    root.className = state.kind;
    root.replaceChildren();
    show = VIEWS[state.kind](root);
  }
  const cut = state.model.lastIndexOf("/") + 1;
  write(byId("owner"), state.model.slice(0, cut));
  write(byId("model"), state.model.slice(cut));
  document.title = `${state.model} · potluck`;
  last = state.loading ? null : state;
  say(last ? show(state) : { status: "Starting" }, Boolean(last));
}

async function fetchState(signal) {
  try {
    const response = await ask("page/state", { signal });
    if (response.status === 401) return { locked: true };
    if (response.ok) return { state: await response.json() };
    return { lost: response.status === 500 ? "frozen" : "gone" };
  } catch {
    return { lost: signal.aborted ? "frozen" : "gone" };
  }
}

async function poll() {
  const own = (asking = AbortSignal.timeout(PATIENCE_MS));
  const { state, locked, lost } = await fetchState(own);
  if (asking !== own) return; // the key has changed meanwhile
  asking = null;
  if (locked && tryNextKey()) return poll();
  byId("starting").hidden = !state?.loading;
  if (lost) return say((last && show({ ...last, lost })) || LOSSES[lost]);
  lock(Boolean(locked));
  if (state) present(state);
}

function start() {
  takeKeyFromAddress();
  poll();
}

byId("lock").addEventListener("submit", (event) => {
  event.preventDefault();
  keepKeys(byId("key").value);
  poll();
});
addEventListener("hashchange", start); // a new #key=… does not load the page again
new Worker("page/ticker.js").addEventListener("message", () => asking || poll());
start();

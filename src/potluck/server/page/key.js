// The API key. It may come after the address as #key=…, which a browser never sends, and it lasts for this tab.

import { recall, remember } from "./storage.js";

let keys = recall("keys") ?? []; // the one in use, and then other readings of the address

export function keepKeys(...given) {
  keys = [...new Set(given.map((key) => key.replace(/[\0-\x1f\x7f]/g, "").trim()))];
  remember("keys", keys);
}

// All that follows `key=` is the key. A % in it may be an escape, or itself.
export function takeKeyFromAddress() {
  const given = (location.hash.match(/^#key=(.+)/) ?? location.href.match(/\?key=(.+)/))?.[1];
  if (!given) return;
  keepKeys(new URLSearchParams(`key=${given.replace(/[+&]/g, encodeURIComponent)}`).get("key"), given);
  history.replaceState(null, "", location.pathname);
}

// After a refusal. Returns whether there was another reading to try.
export function tryNextKey() {
  if (keys.length < 2) return false;
  keepKeys(...keys.slice(1));
  return true;
}

export const hasKey = () => Boolean(keys[0]);

// A header holds bytes, so the key goes as UTF-8.
export const authorization = () => `Bearer ${String.fromCharCode(...new TextEncoder().encode(keys[0] ?? ""))}`;

// Requests to potluck. Every failure is an Error whose message is a sentence for the user.

import { authorization } from "./key.js";

export const GONE = "The server cannot be reached. Check that potluck is still running.";
const CUT_OFF = "The server stopped in the middle of the answer.";

const refusal = ({ message, code }) => Object.assign(new Error(message[0].toUpperCase() + message.slice(1)), { code });

export const ask = (path, { headers, ...options } = {}) =>
  fetch(path, { ...options, headers: { ...headers, Authorization: authorization() } });

export async function* events(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  const response = await ask(path, { method: "POST", headers, body: JSON.stringify({ ...body, stream: true }), signal }).catch(() => null);
  if (!response) throw new Error(GONE);
  if (!response.ok) {
    const answer = await response.json().catch(() => null); // a proxy's is not JSON
    throw refusal(answer?.error ?? { message: `The server answered with error ${response.status}.` });
  }
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error(CUT_OFF);
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((one) => one.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice(6));
      if (event.error) throw refusal(event.error);
      yield event;
    }
  }
}

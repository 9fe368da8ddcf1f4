// Requests to potluck. The key may come after the address as #key=…, which a browser never sends, and lasts for this tab.

const given = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("key");
if (given) {
  keepKey(given);
  history.replaceState(null, "", location.pathname);
}

export function keepKey(key) {
  sessionStorage.setItem("key", key);
}

export const hasKey = () => Boolean(sessionStorage.getItem("key"));

export function ask(path, options = {}) {
  const key = String.fromCharCode(...new TextEncoder().encode(sessionStorage.getItem("key") ?? ""));
  return fetch(path, { ...options, headers: { "Content-Type": "application/json", Authorization: `Bearer ${key}` } });
}

export async function* events(path, body, signal) {
  const response = await ask(path, { method: "POST", body: JSON.stringify({ ...body, stream: true }), signal });
  if (!response.ok) throw new Error((await response.json()).error.message);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The server stopped in the middle of the answer.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((one) => one.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

// A button that copies text.

import { make } from "./parts.js";

const SHOWN_MS = 1500;

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page that comes over plain HTTP from another machine has no `navigator.clipboard`.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    const copied = document.execCommand("copy");
    document.removeEventListener("copy", fill);
    return copied;
  }
}

export function copyButton(ariaLabel, textOf) {
  const button = make("button", { type: "button", className: "copy", ariaLabel }, "Copy");
  button.addEventListener("click", async () => {
    button.textContent = (await copy(textOf())) ? "Copied" : "Could not copy";
    setTimeout(() => (button.textContent = "Copy"), SHOWN_MS);
  });
  return button;
}

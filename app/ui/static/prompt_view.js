// "What the model sees": the prompt that Generate would send, part by part.

import { alertOf, byId, draw, make, notesOf, say } from "./shared.js";

function partOf({ kind, label, name, text, tokens }) {
  const title = [label, name, say("tokens: {tokens}", { tokens })].filter(Boolean).join(" · ");
  return make("div", { className: `part ${kind}` }, make("p", { className: "quiet" }, title), make("p", { className: "prose" }, text));
}

/** `usage` is the server's answer, or {error}. */
export function drawPrompt(usage) {
  const { parts = [], left_out = [], error = "" } = usage ?? {};
  const over = left_out.length ? [say("These entries do not fit in the token budget: {names}.", { names: left_out.join("; ") })] : [];
  draw(byId("prompt-notes"), [error, over], () => [...alertOf(error), ...notesOf(over)]);
  const box = byId("prompt-parts");
  const wasAtEnd = box.scrollTop + box.clientHeight >= box.scrollHeight - 5;
  draw(box, parts, () => parts.map(partOf));
  if (wasAtEnd) box.scrollTop = box.scrollHeight;
}

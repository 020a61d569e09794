// The header: what the server is doing, the other language, and the key when it is asked for.

import { on, poll, server } from "./server.js";
import { byId, draw, language, make, say } from "./shared.js";

function badge({ state, choice, wanted, stage, fault }) {
  if (fault) return ["none", fault.message];
  if (state === "ready") return [state, choice.adapter_strength === 1 ? choice.model : say("{model}, strength {adapter_strength}", choice)];
  if (state === "training") return [state, say("Training…")];
  if (state === "none") return [state, say("No model is loaded")];
  const percent = stage ? ` ${Math.round((100 * stage[1]) / stage[2])}%` : "";
  return [state, say("Loading {model}…", wanted) + percent];
}

function show() {
  const [className, text] = badge(server);
  draw(byId("model-badge"), [className, text], () => [make("span", { className, title: text }, text)]);
  const [form, locked] = [byId("key-form"), Boolean(server.fault?.locked)];
  const asked = !form.hidden;
  form.hidden = !(locked || (asked && server.fault)); // it stays while the server is away
  if (locked && !asked) form.scrollIntoView({ block: "nearest" });
}

async function signIn(event) {
  event.preventDefault();
  const headers = { Authorization: `Bearer ${byId("key").value.trim()}` };
  const isSendable = /^[ -~]*$/.test(headers.Authorization); // no key has other characters
  const right = isSendable && (await fetch("/ui/key", { method: "POST", headers }).then(({ ok }) => ok, () => null));
  byId("key-fault").textContent = right === null ? say("The server does not answer.") : right ? "" : say("That key is wrong.");
  if (right !== null) byId("key").value = "";
  poll();
}

export function mount() {
  const [textContent, href] = language() === "ru" ? ["English", "/?lang=en"] : ["Русский", "/ru/"];
  Object.assign(byId("other-language"), { textContent, href });
  byId("key-form").onsubmit = signIn;
  on("status", show);
  on("click", ({ target }) => target.closest("[role=tab], .overflow-dropdown") && setTimeout(poll, 50));
  on("visibilitychange", () => document.hidden || poll());
  poll();
}

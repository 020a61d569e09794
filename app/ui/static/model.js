// The Model tab: the choice of a model, its load, and what is known of it.

import { offerExport } from "./exporting.js";
import { browse } from "./folders.js";
import { Message } from "./message.js";
import { get, on, poll, post, server } from "./server.js";
import { alertOf, button, byId, draw, factsOf, isShown, language, make, notesOf, progressOf, say } from "./shared.js";

const OWN_FIELDS = ["tokenizer", "num_attention_heads", "base", "adapter_strength"];
const WARNINGS = {
  batch: "Loading a model stops the batch that is running. You can resume it later.",
  training: "Loading a model stops the training run. It is saved, and you can resume it later.",
};
const message = new Message("model-message");
let recent = [];
let followed = null; // the latest load that the form has seen
let filled = null; // the model that the form was last filled in for
let isEdited = false; // since the form last followed the server, or was sent

const fields = () => byId("model-form").elements;

function fill(choice) {
  for (const name of OWN_FIELDS) fields()[name].value = choice[name] ?? "";
  if (choice.adapter_strength === 1) fields().adapter_strength.value = "";
  for (const name of ["device", "precision", "backend"].filter((name) => choice[name])) {
    const { options } = fields()[name];
    if (![...options].some(({ value }) => value === choice[name])) options.add(new Option(choice[name]));
    fields()[name].value = choice[name];
  }
  if (fields().model.value !== choice.model) fields().model.value = choice.model;
  filled = choice;
  drawCarried();
}

/** Nothing on the form is ever erased. A note says so if its fields were filled in for another model. */
function modelTyped() {
  const { value } = fields().model;
  const known = recent.find(({ model }) => model === value);
  const isBlank = OWN_FIELDS.every((name) => !fields()[name].value);
  if (known && isBlank) fill({ ...known, device: null, precision: null, backend: null });
  message.clear();
  drawCarried();
}

function drawCarried() {
  const { value } = fields().model;
  const carried = filled && filled.model !== value && OWN_FIELDS.some((name) => fields()[name].value && fields()[name].value === String(filled[name]));
  draw(byId("model-carried"), carried && filled.model, () => {
    if (!carried) return [];
    const clear = button(say("Clear them"), () => fill({ model: fields().model.value }));
    return [make("p", { className: "note bar" }, say("The heads, tokenizer, base or strength below were given for {model}.", filled), clear)];
  });
}

/**
 * Loads the model that `chosen()` gives. Asks first, on the line `asking`, if that would end other work.
 * `then` follows once it has begun.
 */
export async function load(chosen, asking, then = () => {}, sure = false) {
  const { would_end } = await post("model", { ...chosen(), sure });
  if (!would_end) return poll().then(then);
  const anyway = asking.handling(() => load(chosen, asking, then, true));
  const buttons = [button(say("Stop it and load"), anyway), button(say("Cancel"), () => asking.clear())];
  asking.tell(say(WARNINGS[would_end]), ...buttons);
}

function submit(event) {
  event.preventDefault();
  return load(() => {
    isEdited = false;
    return Object.fromEntries(new FormData(byId("model-form")));
  }, message);
}

function pick(choice) {
  fill(choice);
  isEdited = true;
  message.clear();
}

function knownModels(suggested) {
  const group = (title, choices) => {
    const chips = choices.map((choice) => button(choice.model, () => pick(choice)));
    return choices.length ? [make("p", { className: "quiet" }, title), make("div", { className: "bar" }, ...chips)] : [];
  };
  return [...group(say("Recent"), recent), ...group(say("Suggested"), suggested.map((model) => ({ model })))];
}

function drawProgress(error) {
  const { state, wanted, stage, cancelled, loads } = server;
  const [box, loading] = [byId("model-progress"), state === "loading"];
  const before = box.textContent;
  draw(box, [loading, wanted, cancelled, error, loads], () => {
    if (!loading) return cancelled ? notesOf([say("The load was cancelled.")]) : alertOf(error);
    const cancel = button(cancelled ? say("Cancelling…") : say("Cancel"), message.handling(() => post("model/cancel").then(poll)));
    Object.assign(cancel, { id: "cancel-load", disabled: cancelled });
    const title = make("span", { className: "spacer" }, say("Loading {model}…", wanted));
    return [make("p", { className: "bar" }, title, cancel), make("div", { id: "model-stage" })];
  });
  if (loading) {
    const detail = make("p", { className: "quiet" }, stage ? `${stage[0]}: ${stage.slice(1).map((count) => count.toLocaleString(language())).join(" / ")}` : "");
    draw(byId("model-stage"), stage, () => [progressOf(stage), detail]);
  } else if (box.textContent !== before) box.scrollIntoView({ block: "nearest" });
}

async function refresh() {
  if (!isShown("model") || server.fault) return;
  const about = await get("model").catch(() => null);
  if (!about) return;
  ({ recent } = about);
  const shown = server.wanted && JSON.stringify(server.wanted);
  // The form follows the server, until someone changes it.
  if (shown && shown !== followed && !isEdited) fill(server.wanted);
  followed = shown;
  if (about.error && filled?.model === server.wanted?.model) filled = null; // its path is about to be corrected
  drawProgress(about.error);
  byId("model-export").hidden = server.state !== "ready";
  draw(byId("known-models"), [recent, about.suggested], () => knownModels(about.suggested));
  draw(byId("model-status"), [about.notices, about.facts], () => [...notesOf(about.notices), factsOf(about.facts)]);
}

export async function mount({ precisions, backends }) {
  fields().precision.append(...precisions.map((name) => new Option(name)));
  fields().backend.append(...backends.map((name) => new Option(name)));
  byId("model-form").oninput = () => {
    isEdited = true;
    drawCarried();
  };
  byId("model-form").onsubmit = message.handling(submit);
  byId("model-name").oninput = modelTyped;
  byId("model-export").onclick = () => offerExport(server.choice.model.split(/[\\/]/).findLast(Boolean).replace(/\.(gguf|pth?|bin)$/, ""));
  for (const element of document.querySelectorAll("[data-browse]")) {
    const input = fields()[element.dataset.browse];
    element.onclick = () =>
      browse(input.value || fields().model.value, (path) => {
        input.value = path;
        input.dispatchEvent(new Event("input", { bubbles: true }));
      });
  }
  on("status", refresh);
  await refresh(); // so that the form is not filled in under the user's hands
}

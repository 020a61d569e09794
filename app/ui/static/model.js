// The Model tab: the choice of a model, its load, and what is known of it.

import { offerExport } from "./exporting.js";
import { browse } from "./folders.js";
import { Message } from "./message.js";
import { get, on, poll, post, server } from "./server.js";
import { alertOf, button, byId, draw, factsOf, isShown, make, notesOf, say } from "./shared.js";

const OWN_FIELDS = ["tokenizer", "num_attention_heads", "base", "adapter_strength"];
const WARNINGS = {
  batch: "Loading a model stops the batch that is running. It can go on later.",
  training: "Loading a model stops the training run. It is saved, and can go on later.",
};
const message = new Message("model-message");
let recent = [];
let followed = null; // the latest load that the form has seen
let owner = null; // the model that the form's own fields were given for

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
  owner = choice.model;
}

/** What was given for one model never goes with another. */
function modelTyped() {
  const { value } = fields().model;
  const known = recent.find(({ model }) => model === value);
  const untouched = owner !== null || OWN_FIELDS.every((name) => !fields()[name].value);
  if (known && untouched) fill({ ...known, device: null, precision: null, backend: null });
  else if (owner !== null && owner !== value) {
    fill({ model: value });
    owner = null;
  }
  message.clear();
}

/** Asks first, on the line `asking`, if that would end other work. `then` follows once it has begun. */
export async function load(choice, asking, then = () => {}, sure = false) {
  const { would_end } = await post("model", { ...choice, sure });
  if (!would_end) return poll().then(then);
  const anyway = asking.handling(() => load(choice, asking, then, true));
  asking.tell(say(WARNINGS[would_end]), button(say("Stop it and load"), anyway), button(say("Cancel"), () => asking.clear()));
}

function submit(event) {
  event.preventDefault();
  owner = fields().model.value;
  return load(Object.fromEntries(new FormData(byId("model-form"))), message);
}

function knownModels(suggested) {
  const group = (title, choices) => {
    const chips = choices.map((choice) => Object.assign(button(choice.model, () => (fill(choice), message.clear())), { type: "button" }));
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
    Object.assign(cancel, { id: "cancel-load", type: "button", disabled: cancelled });
    const title = make("span", { className: "spacer" }, say("Loading {model}…", wanted));
    return [make("p", { className: "bar" }, title, cancel), make("div", { id: "model-stage" })];
  });
  if (loading) {
    const detail = make("p", { className: "quiet" }, stage ? `${stage[0]}: ${stage[1]} / ${stage[2]}` : "");
    draw(byId("model-stage"), stage, () => [make("progress", stage ? { value: stage[1], max: stage[2] } : {}), detail]);
  } else if (box.textContent !== before) box.scrollIntoView({ block: "nearest" });
}

async function refresh() {
  if (!isShown("model") || server.fault) return;
  const about = await get("model").catch(() => null);
  if (!about) return;
  ({ recent } = about);
  const shown = server.wanted && JSON.stringify(server.wanted);
  // The form follows the server, until someone changes it.
  if (shown && shown !== followed && owner === fields().model.value) fill(server.wanted);
  followed = shown;
  drawProgress(about.error);
  byId("model-export").hidden = server.state !== "ready";
  draw(byId("known-models"), [recent, about.suggested], () => knownModels(about.suggested));
  draw(byId("model-status"), [about.notices, about.facts], () => [...notesOf(about.notices), factsOf(about.facts)]);
}

export async function mount({ precisions, backends }) {
  fields().precision.append(...precisions.map((name) => new Option(name)));
  fields().backend.append(...backends.map((name) => new Option(name)));
  owner = "";
  byId("model-form").onsubmit = message.handling(submit);
  byId("model-name").oninput = modelTyped;
  byId("model-export").onclick = () => offerExport(server.choice.model.split(/[\\/]/).findLast(Boolean).replace(/\.(gguf|pth?|bin)$/, ""));
  for (const element of document.querySelectorAll("[data-browse]")) {
    const input = fields()[element.dataset.browse];
    element.onclick = () =>
      browse(input.value || fields().model.value, (path) => {
        input.value = path;
        input.dispatchEvent(new Event("input"));
      });
  }
  on("status", refresh);
  await refresh(); // so that the form is not filled in under the user's hands
}

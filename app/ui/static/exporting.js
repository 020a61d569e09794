// A dialog that exports a model as a GGUF file or a Hugging Face folder. The server keeps the state.

import { Message } from "./message.js";
import { get, post } from "./server.js";
import { alertOf, button, byId, draw, make, notesOf, progressOf, say } from "./shared.js";

const ONLY_IN_GGUF = ["int8", "int4"];
const message = new Message("export-fault");
let [timer, isFollowed, subject] = [null, false, null];

const fields = () => byId("export-form").elements;

function offerPrecisions() {
  const { format, weights } = fields();
  for (const option of weights.options) option.disabled = format.value !== "gguf" && ONLY_IN_GGUF.includes(option.value);
  if (weights.selectedOptions[0].disabled) weights.value = "auto";
}

function copyable(id, label, value) {
  const input = make("input", { id, value, readOnly: true, className: "spacer", onfocus: () => input.select() });
  // The clipboard's own API is missing on a page that is served over plain HTTP from another computer.
  const copy = button(say("Copy"), () => {
    input.select();
    document.execCommand("copy");
  });
  return make("div", { className: "field" }, make("label", { htmlFor: id }, label), make("span", { className: "bar" }, input, copy));
}

function outcome({ state, error, path, command }) {
  if (state === "cancelled") return notesOf([say("The export was cancelled.")]);
  if (state !== "done") return alertOf(error);
  const forOllama = command ? [copyable("export-command", say("To add it to Ollama, run this in a terminal:"), command)] : [];
  return [copyable("export-path", say("The model is saved here:"), path), ...forOllama];
}

function show(status) {
  const { state, stage, notices } = status;
  const running = state === "running";
  isFollowed ||= running;
  byId("export-start").disabled = running;
  byId("export-cancel").hidden = !running;
  draw(byId("export-progress"), [running, stage], () => {
    if (!running) return [];
    return [make("p", {}, stage ? stage[0] : say("Getting ready…")), progressOf(stage)];
  });
  draw(byId("export-result"), [isFollowed, state, notices, status.path], () => (isFollowed ? [...outcome(status), ...notesOf(notices)] : []));
}

async function poll() {
  clearTimeout(timer);
  const status = await get("export").catch((error) => message.fail(error));
  if (status) show(status);
  if (byId("export").open && (!status || status.state === "running")) timer = setTimeout(poll, 400);
}

/** Opens the dialog for the result of the training run `run`, or else for the loaded model. */
export function offerExport(name, run = "") {
  if (subject !== `${run}/${name}`) {
    [subject, isFollowed] = [`${run}/${name}`, false];
    fields().name.value = name;
    draw(byId("export-result"), null, () => []);
  }
  byId("export-form").onsubmit = message.handling(async (event) => {
    event.preventDefault();
    await post("export", { ...Object.fromEntries(new FormData(event.target)), run });
    isFollowed = true;
    await poll();
  });
  fields().format.onchange = offerPrecisions;
  byId("export-cancel").onclick = message.handling(() => post("export/cancel"));
  byId("export-close").onclick = () => byId("export").close();
  message.clear();
  byId("export").showModal();
  poll();
}

// The Batch tab: a file and its preview, and the list of batches as the server tells of them.

import { history } from "./editor.js";
import { Message } from "./message.js";
import { get, on, poll, post, server, upload } from "./server.js";
import { alertOf, button, byId, choice, draw, encodingChoice, isShown, make, notesOf, say, single, whenDropped, whenFileChosen } from "./shared.js";

const STATES = {
  running: "Running, {finished} of {total}",
  finished: "Finished, {finished} of {total}",
  stopped: "Stopped, {finished} of {total}",
  interrupted: "Interrupted, {finished} of {total}",
  failed: "Failed, {finished} of {total}",
  unknown: "Results: {finished}",
};
const message = new Message("batch-message");
const cards = new Map(); // by id
let steering = {}; // the label of each setting that adds words of its own to a prompt, or bans some
let chosen = null; // {file, column, encoding}

function table({ rows, columns }) {
  const row = (tag, cells) => make("tr", {}, ...cells.map((cell) => make(tag, {}, cell)));
  const names = [chosen.column || say("Prompt"), ...columns].slice(0, rows[0].length);
  return make("div", { className: "table" }, make("table", {}, row("th", names), ...rows.map((cells) => row("td", cells))));
}

const preview = message.handling(async (changes) => {
  const asked = (chosen = { ...chosen, ...changes });
  const { file, column, encoding } = asked;
  if (changes.file) byId("preview").replaceChildren(make("b", {}, file.name));
  const found = await upload("batches/preview", file, { column, encoding });
  if (asked !== chosen) return;
  const names = [...new Set([column, ...found.columns])].filter(Boolean);
  const columns = [[say("Found by itself"), ""], ...names.map((name) => [name, name])];
  const title = found.error ? file.name : say("{name}, prompts: {count}", { name: file.name, count: found.count });
  const readAs = found.encoding && say("{name} was read as {encoding}. If the text looks wrong, choose another.", { ...found, name: file.name });
  byId("preview").replaceChildren(
    make("b", {}, title),
    ...alertOf(found.error),
    ...notesOf([readAs, ...found.notices].filter(Boolean)),
    ...(found.encoding || (found.error && !names.length) ? [encodingChoice(found.encoding, (encoding) => preview({ encoding }))] : []),
    ...(names.length ? [choice(say("Prompt column"), columns, column, (column) => preview({ column }))] : []),
    ...(found.rows ? [table(found)] : []),
  );
  byId("preview").scrollIntoView({ block: "nearest" });
});

function currentSettings() {
  const count = byId("samples");
  if (!count.validity.valid) throw new Error(say("Samples for each prompt must be a whole number from 1 to 1000."));
  return { ...history.settings, num_samples: count.valueAsNumber };
}

const clicking = (action) => single(message.handling(action));

async function run() {
  if (!chosen) throw new Error(say("Choose a file first."));
  const { file, column, encoding } = chosen;
  const id = await upload("batches", file, { column, encoding }, { settings: JSON.stringify(currentSettings()) });
  await Promise.all([poll(), refresh()]);
  cards.get(id)?.scrollIntoView({ block: "nearest" });
}

function controls({ id, file, state, loaded, is_gone, blames_setting, total }, hasResults) {
  const act = (path, body = () => ({})) => clicking(() => post(`batches/${path}`, body()).then(poll));
  const own = encodeURIComponent(id);
  const link = (kind) => make("a", { href: `/ui/batches/${own}/results.${kind}`, download: "" }, `.${kind}`);
  const parts = hasResults ? [`${say("Download results")}:`, ...["xlsx", "csv", "jsonl", "txt"].map(link)] : [];
  parts.push(make("span", { className: "spacer" }));
  if (state === "running") return [...parts, button(say("Stop the batch"), act("stop"))];
  const starts = [];
  if (total && state !== "finished" && !blames_setting && !is_gone) starts.push(button(loaded ? say("Resume the batch") : say("Load its model and resume"), act(`${own}/resume`)));
  if (total && (state === "failed" || is_gone)) starts.push(button(say("Run anew with the current settings"), act(`${own}/again`, currentSettings)));
  const confirm = () => message.confirmErasing(say("The results of {name} will be gone for good.", { name: file || id }), act(`${own}/delete`));
  return [...parts, ...starts.map((start) => Object.assign(start, { disabled: server.batch })), button(say("Delete"), clicking(confirm))];
}

function account(batch) {
  const { id, file, model, state, finished, total, error, notices, settings, is_gone } = batch;
  const began = id.replace(/^(\d+-\d+-\d+)-(\d\d)(\d\d).*/, "$1 $2:$3");
  const status = make("span", { className: `state ${state}` }, say(STATES[state], batch));
  return [
    make("p", { className: "bar" }, make("b", { className: "spacer" }, file || began), status),
    ...(file ? [make("p", { className: "quiet" }, `${began} · ${model}`)] : []),
    ...(settings.length ? [make("p", { className: "quiet settings" }, settings.map((pair) => pair.join(": ")).join(" · "))] : []),
    ...notesOf(is_gone ? [say("Its model is no longer at that path. Load the model from its new place, and the batch can be resumed.")] : []),
    ...(state === "running" ? [make("progress", { value: finished, max: total })] : []),
    ...(state === "stopped" ? notesOf(error ? [error] : []) : alertOf(error)),
    ...notesOf(notices),
  ];
}

function drawSteering() {
  const names = Object.keys(steering).filter((name) => history.settings[name]?.trim()).map((name) => steering[name]);
  draw(byId("batch-steering"), names, () => notesOf(names.length ? [say("The open draft steers every sample with: {names}.", { names: names.join(", ") })] : []));
}

async function refresh() {
  if (!isShown("batches") || server.fault) return;
  drawSteering();
  const batches = await get("batches").catch((error) => error.away || message.fail(error));
  if (!Array.isArray(batches)) return;
  for (const batch of batches) {
    const { id, state, loaded, is_gone, finished, latest } = batch;
    if (!cards.has(id)) {
      const parts = [make("div", { className: "stack" }), make("p", { className: "bar" }), make("p", { className: "prose" })];
      cards.set(id, make("div", { className: "card batch" }, ...parts));
    }
    const [top, bar, sample] = cards.get(id).children;
    draw(top, batch, () => account(batch));
    draw(bar, [state, loaded, is_gone, finished > 0, server.batch], () => controls(batch, finished > 0));
    draw(sample, latest, () => [latest]);
  }
  const hint = make("p", { className: "quiet" }, say("Progress and results will appear here."));
  const ids = batches.map(({ id }) => id);
  draw(byId("batch-list"), ids, () => (ids.length ? ids.map((id) => cards.get(id)) : [hint]));
}

export function mount(setup) {
  ({ steering } = setup);
  const take = (file) => file && preview({ file, column: "", encoding: "" });
  whenFileChosen("prompt-file", take);
  byId("choose-prompts").onclick = () => byId("prompt-file").click();
  whenDropped("prompt-drop", ([file]) => take(file));
  byId("run").onclick = clicking(run);
  on("status", refresh);
}

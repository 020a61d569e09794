// The Batch tab: a file and its preview, and the list of batches as the server tells of them.

import { history } from "./editor.js";
import { Message } from "./message.js";
import { get, on, poll, post, server, upload } from "./server.js";
import { alertOf, button, byId, choice, draw, encodingChoice, isShown, make, notesOf, say, whenFileChosen } from "./shared.js";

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

async function run() {
  if (!chosen) throw new Error(say("Choose a file first."));
  const { file, column, encoding } = chosen;
  const count = byId("samples");
  if (!count.validity.valid) throw new Error(say("Samples for each prompt must be a whole number from 1 to 1000."));
  const settings = JSON.stringify({ ...history.settings, num_samples: count.valueAsNumber });
  const id = await upload("batches", file, { column, encoding }, { settings });
  await Promise.all([poll(), refresh()]);
  cards.get(id)?.scrollIntoView({ block: "nearest" });
}

function controls({ id, state, loaded, total }, hasResults) {
  const act = (path) => message.handling(() => post(`batches/${path}`).then(poll));
  const link = (kind) => make("a", { href: `/ui/batches/${encodeURIComponent(id)}/results.${kind}`, download: "" }, `.${kind}`);
  const parts = hasResults ? [`${say("Download results")}:`, ...["xlsx", "csv", "jsonl", "txt"].map(link)] : [];
  parts.push(make("span", { className: "spacer" }));
  if (state === "running") parts.push(button(say("Stop the batch"), act("stop")));
  else if (total && state !== "finished") {
    const resume = button(loaded ? say("Go on") : say("Load its model and go on"), act(`${encodeURIComponent(id)}/resume`));
    parts.push(Object.assign(resume, { disabled: server.batch }));
  }
  return parts;
}

function account(batch) {
  const { id, file, model, state, finished, total, error, notices } = batch;
  const began = id.replace(/^(\d+-\d+-\d+)-(\d\d)(\d\d).*/, "$1 $2:$3");
  const status = make("span", { className: `state ${state}` }, say(STATES[state], batch));
  return [
    make("p", { className: "bar" }, make("b", { className: "spacer" }, file || began), status),
    ...(file ? [make("p", { className: "quiet" }, `${began} · ${model}`)] : []),
    ...(state === "running" ? [make("progress", { value: finished, max: total })] : []),
    ...(state === "stopped" ? notesOf(error ? [error] : []) : alertOf(error)),
    ...notesOf(notices),
  ];
}

async function refresh() {
  if (!isShown("batches") || server.fault) return;
  const batches = await get("batches").catch((error) => error.away || message.fail(error));
  if (!Array.isArray(batches)) return;
  for (const batch of batches) {
    const { id, state, loaded, finished, latest } = batch;
    if (!cards.has(id)) {
      const parts = [make("div", { className: "stack" }), make("p", { className: "bar" }), make("p", { className: "prose" })];
      cards.set(id, make("div", { className: "card batch" }, ...parts));
    }
    const [top, bar, sample] = cards.get(id).children;
    draw(top, batch, () => account(batch));
    draw(bar, [state, loaded, finished > 0, server.batch], () => controls(batch, finished > 0));
    draw(sample, latest, () => [latest]);
  }
  const hint = make("p", { className: "quiet" }, say("Progress and results will appear here."));
  const ids = batches.map(({ id }) => id);
  draw(byId("batch-list"), ids, () => (ids.length ? ids.map((id) => cards.get(id)) : [hint]));
}

export function mount() {
  const take = (file) => file && preview({ file, column: "", encoding: "" });
  whenFileChosen("prompt-file", take);
  byId("choose-prompts").onclick = () => byId("prompt-file").click();
  byId("prompt-drop").ondragover = (event) => event.preventDefault();
  byId("prompt-drop").ondrop = (event) => (event.preventDefault(), take(event.dataTransfer.files[0]));
  byId("run").onclick = message.handling(run);
  on("status", refresh);
}

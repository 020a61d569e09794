// What the server is doing: the badge in the header, and the Model and Batch tabs' right halves.

import { alertOf, byId, draw, get, make, say, useWords } from "./shared.js";

export const server = { state: "loading", loads: 0, context: null };
let timer;

function badge({ state, name, wanted, stage }) {
  const percent = stage ? ` ${Math.round((100 * stage[1]) / stage[2])}%` : "";
  const text = { ready: name, loading: say("Loading {name}…", { name: wanted }) + percent, training: say("Training…") };
  return [make("span", { className: state }, text[state] ?? say("No model is loaded"))];
}

function modelStatus({ state, wanted, stage, error, notices, facts }) {
  if (state === "loading") {
    const bar = make("progress", stage ? { value: stage[1], max: stage[2] } : {});
    const detail = stage ? `${say(stage[0])}: ${stage[1]} / ${stage[2]}` : "";
    return [make("p", {}, say("Loading {name}…", { name: wanted })), bar, make("p", {}, detail)];
  }
  const rows = facts.flatMap(([label, text]) => [make("dt", {}, say(label)), make("dd", {}, text)]);
  const notes = notices.filter((note) => !facts.some(([, text]) => text === note));
  return [...alertOf(error), ...notes.map((note) => make("p", { className: "note" }, note)), make("dl", {}, ...rows)];
}

function batchStatus(batch) {
  if (!batch) return [make("p", { className: "quiet" }, say("Progress and results will appear here."))];
  const link = (kind) => make("a", { href: `/ui/results.${kind}`, download: "" }, `.${kind}`);
  const downloads = [`${say("Download results")}:`, ...["xlsx", "csv", "jsonl", "txt"].map(link)];
  return [
    ...alertOf(batch.error),
    ...batch.notices.map((note) => make("p", { className: "note" }, note)),
    make("p", {}, say("{finished} of {total} done", batch)),
    make("progress", { value: batch.finished, max: batch.total }),
    make("p", { className: "bar" }, ...(batch.finished ? downloads : [])),
    make("p", { className: "prose" }, batch.latest),
  ];
}

async function poll() {
  clearTimeout(timer);
  try {
    const { batch, ...model } = await get("status");
    const changed = model.loads !== server.loads || model.context !== server.context;
    Object.assign(server, model);
    draw("model-badge", model, () => badge(model));
    draw("model-status", model, () => modelStatus(model));
    draw("batch-status", batch, () => batchStatus(batch));
    if (changed) document.dispatchEvent(new Event("modelchange"));
  } catch (error) {
    draw("model-badge", "away", () => [make("span", { className: "none" }, error.message)]);
  }
  const watched = byId("model-status")?.offsetParent || byId("batch-status")?.offsetParent;
  clearTimeout(timer);
  timer = setTimeout(poll, watched || server.state === "loading" ? 400 : 1500);
}

export function mount(element, { words, language }) {
  useWords(words);
  document.documentElement.lang = language;
  document.addEventListener("click", ({ target }) => target.closest("[role=tab]") && setTimeout(poll, 50));
  poll();
}

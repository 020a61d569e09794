// The Train tab's right half: a run as the server tells of it. The page keeps nothing of its own.

import { curves } from "./curves.js";
import { alertOf, byId, draw, get, make, post, say } from "./shared.js";

const ENDINGS = { finished: "Finished", "early stop": "Finished: the held-out loss stopped falling", failed: "Failed" };
let wanted = "";
let refusal = "";
let timer;

async function act(action, name) {
  try {
    await post(`training/${action}`, { name });
    refusal = "";
    if (action === "write") document.querySelector(".tab-container:not(.visually-hidden) [role=tab]").click();
  } catch (error) {
    refusal = error.message;
  }
  poll();
}

function controls({ runs, name, running, stopping, resumable, saved }) {
  const button = (id, text, shown, more) =>
    shown ? [make("button", { id: `training-${id}`, onclick: () => act(id, name), ...more }, say(text))] : [];
  const choose = ({ target }) => ((wanted = target.value), poll());
  const options = runs.map((run) => make("option", { value: run, selected: run === name }, run));
  return [
    make("select", { ariaLabel: say("Runs"), disabled: running, onchange: choose }, ...options),
    ...button("stop", stopping ? "Saving…" : "Stop", running, { disabled: stopping }),
    ...button("resume", "Resume", !running && resumable),
    ...button("write", "Write with the result", !running && saved, { className: "main" }),
  ];
}

function progress({ running, stage, start, end, step, seconds_left }) {
  const training = stage?.[0] === "Training";
  if (running && !training && (!start || end)) {
    const bar = make("progress", stage ? { value: stage[1], max: stage[2] } : {});
    return [make("p", {}, say(stage?.[0] ?? "Getting ready…")), bar];
  }
  if (!start) return [];
  const done = running && training ? stage[1] : step;
  const left = seconds_left === null ? "" : say("about {minutes} min left", { minutes: Math.ceil(seconds_left / 60) });
  const state = running ? left : say(ENDINGS[end?.ending] ?? "Stopped");
  const best = !running && end?.best_step ? say("The result is from step {best_step}", end) : "";
  const parts = [say("Step {done} of {steps}", { done, steps: start.steps }), state, best];
  return [make("p", {}, parts.filter(Boolean).join(" · ")), make("progress", { value: done, max: start.steps })];
}

function choices({ start, folder }) {
  if (!start) return [];
  const rows = {
    Model: start.model,
    Method: `${start.method === "lora" ? `LoRA, ${start.precision}` : say("Every weight")}, ${start.device}`,
    Data: say("{tokens} tokens, and {held_out_tokens} held out", start),
    Memory: say("about {size} GiB", { size: (start.memory / 2 ** 30).toFixed(1) }),
    Folder: folder,
  };
  return [make("dl", {}, ...Object.entries(rows).flatMap(([label, text]) => [make("dt", {}, say(label)), make("dd", {}, text)]))];
}

function messages({ error, end, overfit, notices = [] }) {
  const warning = "The model has started to learn the texts by heart. The best one, from step {overfit}, is kept.";
  const notes = [...notices, ...(overfit ? [say(warning, { overfit })] : [])];
  return [...alertOf(refusal || error || end?.error), ...notes.map((note) => make("p", { className: "note" }, note))];
}

const hint = () => make("p", { className: "quiet" }, say("Progress and results will appear here."));

const sample = ({ step, prompt, text }) =>
  make(
    "div",
    { className: "card" },
    make("p", { className: "quiet" }, step ? say("Step {step}", { step }) : say("Before training")),
    make("p", { className: "prose" }, make("b", {}, prompt), text),
  );

/** Each part is drawn only when it changes, so that a click or a selection is not lost. */
function show(run) {
  const { runs, name, running, stopping, saved, start, end, step, training = [], held_out = [], samples = [] } = run;
  const resumable = start && !["finished", "early stop"].includes(end?.ending);
  const state = { runs, name, running, stopping, resumable, saved };
  const steps = Math.max(start?.steps, step);
  draw("training-controls", state, () => (name ? controls(state) : [hint()]));
  draw("training-messages", [refusal, run.error, end, run.overfit, run.notices], () => messages(run));
  draw("training-progress", [run.stage, running, step, start, end], () => progress(run));
  draw("training-curves", [training, held_out, steps], () => curves(training, held_out, steps));
  draw("training-samples", samples, () => samples.map(sample));
  draw("training-choices", [start, name], () => choices(run));
}

async function poll() {
  clearTimeout(timer);
  if (byId("training").offsetParent) {
    try {
      const run = await get(`training?name=${encodeURIComponent(wanted)}`);
      if (run.running) wanted = "";
      show(run);
    } catch (error) {
      draw("training-messages", "away", () => alertOf(error.message));
    }
  }
  clearTimeout(timer);
  timer = setTimeout(poll, 700);
}

export function mount() {
  const parts = ["controls", "messages", "progress", "curves", "samples", "choices"];
  byId("training").append(...parts.map((part) => make("div", { id: `training-${part}` })));
  poll();
}

// The Train tab's right half: a run as the server tells of it. The page keeps nothing of its own.

import { curves } from "./curves.js";
import { Message } from "./message.js";
import { load } from "./model.js";
import { get, post, server } from "./server.js";
import { alertOf, byId, draw, factsOf, isShown, make, notesOf, say, showTab } from "./shared.js";

const ENDINGS = {
  finished: "Finished",
  "early stop": "Finished: the held-out loss stopped falling",
  failed: "Failed",
};
const message = new Message("training-message");
let wanted = "";
let timer;

const act = message.handling(async (action, name, folder) => {
  const { device, precision } = server.choice ?? {};
  const tab = ["write", "chat"].indexOf(action);
  if (tab >= 0) await load({ model: folder, device, precision }, message, () => showTab(tab));
  else await post(`training/${action}`, { name });
  poll();
});

function controls({ runs, name, running, stopping, resumable, saved, folder, chats }) {
  const button = (id, text, shown, more) =>
    shown ? [make("button", { id: `training-${id}`, onclick: () => act(id, name, folder), ...more }, say(text))] : [];
  const choose = ({ target }) => ((wanted = target.value), poll());
  const options = runs.map((run) => make("option", { value: run, selected: run === name }, run));
  return [
    make("select", { ariaLabel: say("Runs"), disabled: running, onchange: choose }, ...options),
    ...button("stop", stopping ? "Saving…" : "Stop", running, { disabled: stopping }),
    ...button("resume", "Resume", !running && resumable),
    ...button("write", "Write with the result", !running && saved && !chats, { className: "main" }),
    ...button("chat", "Chat with the result", !running && saved && chats, { className: "main" }),
  ];
}

function progress({ running, stage, doing, start, end, step, seconds_left }) {
  const training = stage?.[0] === "Training";
  if (running && !training && (!start || end)) {
    const bar = make("progress", stage ? { value: stage[1], max: stage[2] } : {});
    return [make("p", {}, doing ?? say("Getting ready…")), bar];
  }
  if (!start) return [];
  const done = running && training ? stage[1] : step;
  const left = seconds_left === null ? "" : say("about {minutes} min left", { minutes: Math.ceil(seconds_left / 60) });
  const state = running ? left : say(end ? (ENDINGS[end.ending] ?? "Stopped") : "Interrupted");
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
  return [factsOf(Object.entries(rows).map(([label, text]) => [say(label), text]))];
}

function messages({ error, overfit, notices = [] }) {
  const warning = "The model has started to learn the texts by heart. The best one, from step {overfit}, is kept.";
  const notes = [...notices, ...(overfit ? [say(warning, { overfit })] : [])];
  if (server.batch) notes.push(say("A batch is running. Training would stop it; it can go on later."));
  return [...alertOf(error), ...notesOf(notes)];
}

const hint = () => make("p", { className: "quiet" }, say("Progress and results will appear here."));

const sample = ({ step, prompt, text, reply }) =>
  make(
    "div",
    { className: "card" },
    make("p", { className: "quiet" }, step ? say("Step {step}", { step }) : say("Before training")),
    make("p", { className: "prose" }, make("b", {}, prompt), reply ? "\n" : "", text),
  );

function show(run) {
  const { runs, name, running, stopping, saved, start, end, step, training = [], held_out = [], samples = [] } = run;
  const resumable = start && !["finished", "early stop"].includes(end?.ending);
  const state = { runs, name, running, stopping, resumable, saved, folder: run.folder, chats: start?.chats };
  const steps = Math.max(start?.steps, step);
  draw(byId("training-controls"), state, () => (name ? controls(state) : [hint()]));
  draw(byId("training-messages"), [run.error, run.overfit, run.notices, server.batch], () => messages(run));
  draw(byId("training-progress"), [run.stage, running, step, start, end], () => progress(run));
  draw(byId("training-curves"), [training, held_out, steps], () => curves(training, held_out, steps));
  draw(byId("training-samples"), samples, () => samples.map(sample));
  draw(byId("training-choices"), [start, name], () => choices(run));
}

async function poll() {
  clearTimeout(timer);
  if (isShown("training")) {
    try {
      const run = await get("training", { name: wanted });
      if (run.running) wanted = "";
      show(run);
    } catch (error) {
      draw(byId("training-messages"), "away", () => alertOf(error.message));
    }
  }
  clearTimeout(timer);
  timer = setTimeout(poll, 700);
}

export const mount = poll;

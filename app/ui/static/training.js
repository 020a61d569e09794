// The Train tab's runs, as the server tells of them. The page keeps nothing of its own.

import { curves } from "./curves.js";
import { offerExport } from "./exporting.js";
import { browse } from "./folders.js";
import { Message } from "./message.js";
import { load } from "./model.js";
import { get, on, poll as pollStatus, post, server } from "./server.js";
import { alertOf, button, byId, draw, isShown, make, notesOf, progressOf, say, showTab, single } from "./shared.js";
import * as report from "./training_report.js";
import * as sources from "./training_sources.js";

const STATES = {
  running: "Training…",
  finished: "Finished",
  "early stop": "Finished: the held-out loss stopped falling",
  stopped: "Stopped",
  interrupted: "Interrupted",
  failed: "Failed",
  elsewhere: "Being trained by another program",
  "not begun": "Stopped before training began",
  missing: "Its folder is no longer there",
};
const VERDICTS = {
  better: "better than its base",
  same: "the same as its base",
  worse: "worse than its base",
  unmeasured: "not measured",
};
const [WRITE_TAB, CHAT_TAB, MODEL_TAB] = [0, 1, 2];
const message = new Message("training-message");
const startMessage = new Message("start-message");
let wanted = "";
let [asked, timer, wasShown, isLost, acting] = [0, null, false, false, false];

/** An action that answers with the run to show. A click while one is under way is a double click. */
const once = (line, action) => async (...values) => {
  if (acting) return;
  acting = true;
  await line.handling(async () => {
    wanted = await action(...values);
    await Promise.all([poll(), pollStatus()]);
  })();
  acting = false;
};

const act = once(message, (action, id, value = "") => post(`training/${action}`, { id, value }));

const start = once(startMessage, async () => {
  await sources.addTypedPath();
  const id = await post("training/start", sources.typed());
  byId("training-new-name").value = "";
  message.clear();
  byId("training-run").scrollIntoView({ block: "nearest" });
  return id;
});

const use = message.handling(({ folder, chats }) => {
  const { device, precision, backend } = server.choice ?? {};
  return load(() => ({ model: folder, device, precision, backend }), message, () => showTab(chats ? CHAT_TAB : WRITE_TAB));
});

/** Delete and Stop give way to other buttons, which a double click must not press. */
function title({ id, name }, running) {
  const field = make("input", { id: "training-name", value: name, maxLength: 200, ariaLabel: say("Run name") });
  field.onchange = message.handling(async () => {
    try {
      await post("training/rename", { id, value: field.value });
    } catch (error) {
      field.value = name;
      throw error;
    }
    await poll();
  });
  const remove = async () => {
    await act("delete", id);
    if (byId("training-message").hidden) message.tell(say("{name} is deleted.", { name }), button(say("Restore"), () => act("restore", id)));
  };
  return [field, make("button", { id: "training-delete", disabled: running, onclick: single(remove) }, say("Delete"))];
}

function controls(run) {
  const { id, state, stopping, saved, begun, chats, verdict, partial, diverged, busy } = run;
  const control = (name, text, more = {}, action = () => act(name, id)) =>
    make("button", { id: `training-${name}`, onclick: single(action), disabled: busy, ...more }, text);
  if (state === "running") return [control("stop", stopping ? say("Saving…") : say("Stop"), { disabled: stopping })];
  if (!begun || state === "elsewhere") return [];
  const [spoilt, parts] = [diverged || verdict === "worse", []];
  if (spoilt) parts.push(control("again", say("Try again at a tenth of the rate"), { className: "main" }));
  if (saved) {
    const text = chats ? say("Chat with the result") : say("Write with the result");
    const className = spoilt ? "" : "main";
    parts.push(control(chats ? "chat" : "write", verdict === "worse" ? say("Load it anyway") : text, { className, disabled: false }, () => use(run)));
  }
  if (saved) parts.push(control("export", say("Export…"), {}, () => offerExport(byId("training-name").value, id)));
  if (!diverged && ["stopped", "interrupted", "failed"].includes(state)) parts.push(control("resume", say("Resume")));
  if (saved && partial) parts.push(control("measure", say("Complete the report"), {}, () => act("report", id)));
  if (saved && !spoilt) {
    const epochs = make("input", { id: "training-more", value: "1", inputMode: "decimal" });
    const further = control("further", say("Train further"), {}, () => act("further", id, epochs.value));
    parts.push(make("span", { className: "bar" }, make("label", { className: "bar" }, say("More epochs"), epochs), further));
  }
  return parts;
}

function progress({ state, stage, doing, start, end, step, seconds_left }) {
  const [running, training] = [state === "running", stage?.[0] === "Training"];
  if (running && !training) {
    const counted = stage && stage[1] < stage[2];
    return [make("p", {}, counted ? doing : say("Getting ready…")), progressOf(counted && stage)];
  }
  if (!start) return [make("p", {}, say(STATES[state]))];
  const done = running ? stage[1] : step;
  const left = seconds_left === null ? "" : say("about {minutes} min left", { minutes: Math.ceil(seconds_left / 60) });
  const best = !running && end?.best_step ? say("The result is from step {best_step}", end) : "";
  const parts = [say("Step {done} of {steps}", { done, steps: start.steps }), running ? left : say(STATES[state]), best];
  return [make("p", {}, parts.filter(Boolean).join(" · ")), make("progress", { value: done, max: start.steps })];
}

function messages({ state, error, overfit }) {
  const warning = () => say("The model has started to learn the texts by heart. The best one, from step {overfit}, is kept.", { overfit });
  return [...alertOf(error), ...notesOf(state === "running" && overfit ? [warning()] : [])];
}

function deletedRuns(deleted) {
  const row = ({ id, name, ours }) => {
    const erase = () => act("erase", id);
    const confirm = () => message.confirmErasing(say("The files of {name} will be gone for good.", { name }), erase);
    const removal = ours ? button(say("Erase its files…"), confirm) : button(say("Forget it"), single(erase));
    return make("p", { className: "bar" }, make("span", { className: "spacer" }, name), button(say("Restore"), single(() => act("restore", id))), removal);
  };
  const open = byId("training-deleted").firstChild?.open ?? false;
  return deleted.length ? [make("details", { open }, make("summary", {}, say("Deleted runs")), make("div", { className: "stack" }, ...deleted.map(row)))] : [];
}

function show({ runs, deleted, run, busy }) {
  const label = ({ name, state, verdict }) => `${name} · ${say(state === "running" || !VERDICTS[verdict] ? STATES[state] : VERDICTS[verdict])}`;
  draw(byId("training-runs"), [runs, run?.id], () => runs.map((one) => new Option(label(one), one.id, false, one.id === run.id)));
  byId("training-runs").hidden = !runs.length;
  byId("training-start").disabled = busy;
  draw(byId("training-deleted"), deleted, () => deletedRuns(deleted));

  const part = (name, data, build) => draw(byId(`training-${name}`), run && [run.id, data], () => (run ? build() : []));
  const { id, name, state, stopping, saved, start, end, step, stage, folder, diverged, training = [], held_out = [], samples = [] } = run ?? {};
  const running = state === "running";
  const found = running ? null : run?.report;
  const steps = Math.max(start?.steps, step);
  const offered = { id, state, stopping, saved, folder, diverged, busy, begun: Boolean(start), chats: start?.chats, verdict: found?.verdict, partial: found?.could_say_more ?? true };
  const hint = () => [make("p", { className: "quiet" }, say("Progress and results will appear here."))];
  draw(byId("training-controls"), offered, () => (run ? controls(offered) : hint()));
  part("title", [name, running], () => title(run, running));
  part("progress", [state, stage, step, start, end], () => progress(run));
  part("messages", [state, run?.error, run?.overfit], () => messages(run));
  part("verdict", found, () => report.verdict(found));
  part("curves", [training, held_out, steps], () => curves(training, held_out, steps));
  part("report", found, () => report.findings(found));
  part("samples", [samples, found?.complete], () => report.samples(samples, !found?.complete));
  part("facts", [start, run?.notices], () => report.facts(run));
}

function showModel() {
  const { state, choice, batch } = server;
  const change = button(say("Choose another"), () => showTab(MODEL_TAB), "link");
  draw(byId("training-model"), [state, choice?.model, batch], () => {
    if (state === "training") return [say("You can write again once the run ends or you stop it.")];
    if (state !== "ready") return [say("Load the model to train first, on the Model tab.")];
    const warning = batch ? `\n${say("A batch is running. Training would stop it, but you can resume it later.")}` : "";
    return [say("The model to train:"), " ", make("b", {}, choice.model), " ", change, warning];
  });
}

/** The message is shown once, since showing it scrolls the page. */
function lose(error) {
  if (!isLost) message.fail(error);
}

async function poll() {
  clearTimeout(timer);
  const [shown, number] = [isShown("training"), ++asked];
  if (shown && !wasShown) sources.refresh(); // a draft may have changed on another tab
  wasShown = shown;
  const state = shown && (await get("training", { id: wanted }).catch(lose));
  if (number !== asked) return;
  if (state && isLost) message.clear();
  if (shown) isLost = !state;
  if (state) show(state);
  timer = setTimeout(poll, 700);
}

export async function mount() {
  sources.mount();
  byId("training-form").onsubmit = (event) => {
    event.preventDefault();
    start();
  };
  byId("training-runs").onchange = ({ target }) => {
    wanted = target.value;
    message.clear();
    poll();
  };
  byId("training-open").onclick = () => browse("", once(message, (place) => post("training/open", { place })));
  on("status", showModel);
  on("reconnect", () => {
    wasShown = false;
  });
  showModel();
  await poll();
}

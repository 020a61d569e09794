// What can be done to the text: it joins the history, the writer, the view and the drafts.

import * as drafts from "./drafts.js";
import { History, plain } from "./history.js";
import { adoptSettings, mountSettings, settings, whenSettingsChange } from "./settings.js";
import { byId, get, make, say, tell, useWords } from "./shared.js";
import { server } from "./status.js";
import { joined, Writer } from "./streaming.js";
import { surviving, whenBranched } from "./tokens.js";
import { View } from "./view.js";

const history = new History();
const writer = new Writer();
const view = new View(history, writer);

const save = () => drafts.remember(history.state.text, { ...settings }, writer.running ? 1000 : 300);

function changed() {
  save();
  view.clearCards();
  view.draw();
}

function travel(move) {
  if (writer.running) return;
  move();
  view.drawOutcome(null);
  changed();
}

function typed() {
  const [before, text] = [history.state, byId("text").value];
  history.type({ text, tokens: surviving(before.tokens, before.text, text), last: null });
  changed();
}

async function write(base, options, draw) {
  tell("");
  view.clearCards();
  view.drawWaiting();
  let drawn = false;
  const writing = writer.write(base, options, (rows, promptTokens) => {
    const total = promptTokens + rows[0].tokens.length;
    if (total <= server.context) view.drawUsage(total, 0);
    draw(rows, drawn);
    drawn = true;
  });
  view.drawButtons();
  await writing;
  if (!drawn) view.drawOutcome(null);
  save();
  view.draw();
}

/** `offset` is added to a fixed seed. The new state keeps it, so that Retry counts on. */
async function generate(base = history.state, { forced = [], offset = 0 } = {}) {
  if (writer.running) return;
  await write(base, { forced, offset }, ([row], drawnBefore) => {
    const state = { ...joined(base, row), offset };
    if (drawnBefore) history.amend(state);
    else history.push(state);
    view.drawOutcome(row);
    changed();
  });
}

function retry() {
  const { last, offset = 0 } = history.state;
  return last && generate(last, { offset: offset + 1 });
}

function compare() {
  if (writer.running) return;
  const base = history.state;
  const keep = async (row) => {
    writer.stop();
    await done;
    history.push(joined(base, row));
    view.drawOutcome(row);
    changed();
  };
  const done = write(base, { samples: settings.num_samples }, (rows) => {
    view.drawOutcome(null);
    view.drawCards(base, rows, keep);
  });
}

/** Continue from `token`'s place with `alternative`, replaying the ids before it so that none is recut. */
async function branch(token, alternative) {
  if (writer.running) return;
  const { text, tokens } = history.state;
  const index = tokens.indexOf(token);
  const follows = (a, b) => a.run === b.run && a.place + 1 === b.place && a.at + a.text.length === b.at;
  const sameModel = token.run.loads === server.loads;
  let first = index;
  while (sameModel && first > 0 && follows(tokens[first - 1], tokens[first])) first--;
  const base = { text: text.slice(0, tokens[first].at), tokens: tokens.slice(0, first), last: null };

  const generated = tokens.slice(index).reduce((sum, { text }) => sum + text.length, 0);
  const name = drafts.draftName();
  const dropsOwnText = token.at + generated < text.length;
  if (dropsOwnText) await drafts.newDraft(name);
  if (sameModel) {
    await generate(base, { forced: [...tokens.slice(first, index), { ...token, id: alternative.id, p: alternative.p }] });
  } else await generate({ ...base, text: base.text + alternative.text });
  if (dropsOwnText) tell(say("Your own text after this point stays in the draft {name}.", { name }));
}

function adopt(draft) {
  history.begin(plain(draft?.text ?? ""));
  adoptSettings(draft?.settings);
  view.drawOutcome(null);
  view.clearCards();
  view.draw();
}

const reporting = (action) => (event) => Promise.resolve(action(event)).catch((error) => tell(error.message));

const ACTIONS = {
  "generate click": () => generate(),
  "stop click": () => writer.stop(),
  "retry click": retry,
  "compare click": compare,
  "undo click": () => travel(() => history.undo()),
  "redo click": () => travel(() => history.redo()),
  "text input": typed,
  "new click": () => drafts.newDraft().then(() => adopt(null)),
  "open click": () => byId("text-file").click(),
  "download click"() {
    const href = URL.createObjectURL(new Blob([history.state.text], { type: "text/plain;charset=utf-8" }));
    make("a", { href, download: `${drafts.draftName()}.txt` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 10000);
  },
  async "delete click"() {
    if (!confirm(say("Delete the draft {name}?", { name: drafts.draftName() }))) return;
    await drafts.flush();
    if (drafts.isStored()) await drafts.discardDraft(drafts.draftName());
    await drafts.newDraft();
    adopt(null);
  },
  async "text-file change"({ target }) {
    const [file] = target.files;
    const body = await file.arrayBuffer();
    target.value = "";
    const text = await get("decode", { method: "POST", body });
    await drafts.newDraft(file.name.replace(/\.\w+$/, "").slice(0, 180) || undefined);
    adopt({ text });
    save();
  },
  async "draft-list change"({ target }) {
    const name = target.value;
    target.value = "";
    if (name) adopt(await drafts.openDraft(name));
  },
  async "draft-name change"({ target }) {
    const name = target.value.trim();
    await drafts.flush();
    const [old, stored] = [drafts.draftName(), drafts.isStored()];
    if (!name || name === old) return (target.value = old);
    await drafts.newDraft(name);
    save();
    if ((await drafts.flush()) && stored) await drafts.discardDraft(old);
  },
};

function pressed(event) {
  const command = event.ctrlKey || event.metaKey;
  const editing = command && event.target === byId("text") && !event.altKey;
  // Keys are named by their place, so that they work under a Russian layout too.
  const redo = event.code === "KeyY" || (event.code === "KeyZ" && event.shiftKey);
  let id = null;
  if (event.key === "Escape" && writer.running) id = "stop";
  else if (command && event.key === "Enter" && byId("text").offsetParent) id = "generate";
  else if (editing && (redo || event.code === "KeyZ")) id = redo && event.key !== "z" ? "redo" : "undo";
  if (!id) return;
  event.preventDefault();
  byId(id).click();
}

export async function mount(element, { words, examples, fields, presets, fresh }) {
  useWords(words);
  mountSettings(byId("settings"), fields, presets, fresh);
  whenSettingsChange((name) => (save(), name === "memory" && view.draw()));
  whenBranched(branch);
  for (const text of examples) {
    const onclick = () => (history.push(plain(text)), changed());
    byId("examples").append(make("button", { className: "small", onclick }, text));
  }
  adopt(await drafts.resume().catch((error) => tell(error.message)));
  for (const [key, action] of Object.entries(ACTIONS)) {
    const [id, type] = key.split(" ");
    byId(id).addEventListener(type, reporting(action));
  }
  document.addEventListener("keydown", pressed);
  document.addEventListener("modelchange", () => view.measure());
}

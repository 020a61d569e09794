// The text and what can be done to it. A state is {text, tokens, last}, never changed once made;
// `last` is the state before the latest generation, for as long as Retry can safely replace that.

import * as drafts from "./drafts.js";
import { linkSettings, restoreSettings, settings } from "./settings.js";
import { byId, get, lines, make, post, request, say, tell, useWords } from "./shared.js";
import { server } from "./status.js";
import { drawTokens, surviving, whenBranched } from "./tokens.js";

const ENDINGS = {
  eos: "The model ended the text",
  stop: "Reached a stop string",
  length: "Reached the length",
  cancelled: "Stopped",
};
const plain = (text) => ({ text, tokens: [], last: null });
let state = plain("");
let past = [];
let future = [];
let running = null; // its AbortController
let lastTyped = 0;
let retries = 0;
let measuring;

function showButtons() {
  const off = { generate: running, compare: running, stop: !running, retry: running || !state.last };
  Object.assign(off, { undo: running || !past.length, redo: running || !future.length });
  for (const id of ["new", "open", "delete", "draft-list", "draft-name"]) off[id] = running;
  for (const [id, value] of Object.entries(off)) byId(id).disabled = Boolean(value);
  byId("text").readOnly = Boolean(running);
  byId("examples").hidden = Boolean(state.text || running);
}

function showUsage(tokens, slid) {
  const parts = [say("{used} of {context} tokens", { used: tokens - slid, context: server.context ?? "…" })];
  if (slid) parts.push(say("{slid} slid out", { slid }));
  byId("usage").textContent = parts.join(" · ");
  byId("meter").value = server.context ? (tokens - slid) / server.context : 0;
}

async function measure() {
  const measured = state;
  const usage = await post("usage", { text: state.text }).catch(() => null);
  if (!usage || measured !== state || running) return;
  showUsage(usage.tokens, usage.slid);
  if (usage.cut) drawTokens(state, usage.cut);
}

function show(next, { save = true, cards = false } = {}) {
  state = next;
  if (save) drafts.remember(next.text, { ...settings }, running ? 1000 : 300);
  const area = byId("text");
  if (area.value !== next.text) {
    area.value = next.text;
    area.scrollTop = area.scrollHeight;
  }
  if (running) return;
  if (!cards) byId("cards").replaceChildren();
  showButtons();
  drawTokens(state, 0);
  clearTimeout(measuring);
  measuring = setTimeout(measure, 150);
}

function checkpoint(earlier = state) {
  past = [...past.slice(-199), earlier];
  future = [];
  lastTyped = 0;
}

function travel(from, to) {
  if (running || !from.length) return;
  to.push(state);
  lastTyped = 0;
  byId("outcome").textContent = "";
  show(from.pop());
}

function typed() {
  const text = byId("text").value;
  const sweeping = Math.abs(text.length - state.text.length) > 20;
  if (sweeping || Date.now() - lastTyped > 1000) checkpoint();
  lastTyped = Date.now();
  show({ text, tokens: surviving(state.tokens, state.text, text), last: null });
}

function outcome(row) {
  const parts = [say("seed {seed}", row)];
  if (row.speed) parts.unshift(say("{speed} tokens/s", row));
  if (row.end) parts.unshift(say(ENDINGS[row.end]));
  return parts.join(" · ");
}

/** `base` followed by a row's text. */
function joined(base, row) {
  return { text: base.text + row.text, tokens: [...base.tokens, ...row.tokens], last: base };
}

function absorb(row, event, base, forced) {
  const place = row.tokens.length;
  if ("id" in event) {
    const { id, p, rivals, text } = event;
    row.tokens.push({ id, p, rivals, ...forced[place], text, place, run: row, at: base.text.length + row.text.length });
  }
  row.text += event.text;
  row.end = event.end;
}

/** Streams `samples` continuations of `base`, calling `draw(rows)` as they grow. */
async function write(base, { samples = 1, forced = [], offset = 0 }, draw) {
  running = new AbortController();
  showButtons();
  tell("");
  byId("cards").replaceChildren();
  byId("outcome").textContent = say("Waiting for the model…");
  let rows = [];
  let promptTokens, began;
  try {
    const seed = /^\s*-?\d+\s*$/.test(settings.seed) ? String(BigInt(settings.seed) + BigInt(offset)) : settings.seed;
    const body = JSON.stringify({ text: base.text, settings: { ...settings, seed }, samples, forced: forced.map((t) => t.id) });
    const response = await request("write", { method: "POST", body, signal: running.signal });
    for await (const events of lines(response)) {
      for (const event of events) {
        if (event.error || event.notice) tell(event.error ?? event.notice);
        else if (event.seeds) {
          rows = event.seeds.map((seed) => ({ seed, text: "", tokens: [], loads: event.loads }));
          [promptTokens, began] = [event.tokens, performance.now()];
        } else absorb(rows[event.row], event, base, forced);
      }
      if (!rows.some((row) => row.tokens.length)) continue;
      const seconds = (performance.now() - began) / 1000;
      for (const row of rows.filter((row) => seconds > 0.05 && !(row.end && row.speed))) {
        row.speed = Math.round((row.tokens.length - forced.length) / seconds);
      }
      const total = promptTokens + rows[0].tokens.length;
      if (total <= server.context) showUsage(total, 0);
      draw(rows);
    }
  } catch (error) {
    if (error.name !== "AbortError") tell(error instanceof TypeError ? say("The server does not answer. Your text is kept.") : error.message);
  }
  running = null;
  byId("outcome").textContent = "";
  for (const row of rows) row.end ??= "cancelled";
  if (rows.some((row) => row.tokens.length)) draw(rows);
  show(state, { cards: true });
}

async function generate(base = state, options = {}) {
  if (running) return;
  retries = options.offset ?? 0;
  const before = state;
  await write(base, options, ([row]) => {
    if (state === before) checkpoint();
    byId("outcome").textContent = outcome(row);
    show(joined(base, row));
  });
}

const retry = () => state.last && generate(state.last, { offset: retries + 1 });

function compare() {
  if (running) return;
  const base = state;
  const keep = (row) => {
    const kept = () => {
      checkpoint();
      byId("outcome").textContent = outcome(row);
      show(joined(base, row));
    };
    if (!running) return kept();
    running.abort();
    return done.then(kept);
  };
  const done = write(base, { samples: settings.num_samples }, (rows) => {
    byId("outcome").textContent = "";
    rows.forEach((row, index) => {
      if (!byId("cards").children[index]) {
        const button = make("button", { className: "small main", onclick: () => keep(row) }, say("Keep"));
        const footer = make("div", { className: "bar" }, make("span", { className: "quiet spacer" }), button);
        byId("cards").append(make("div", { className: "card" }, make("p", { className: "prose" }), footer));
      }
      const card = byId("cards").children[index];
      const lead = base.text.length > 40 ? `…${base.text.slice(-40).replace(/^\S*\s/, "")}` : base.text;
      card.firstChild.replaceChildren(make("span", { className: "slid" }, lead), row.text);
      card.querySelector(".quiet").textContent = outcome(row).replaceAll(" · ", "\n");
    });
  });
}

/** Continue from `token`'s place with `rival`, replaying the ids before it so that none is recut. */
async function branch(token, rival) {
  if (running) return;
  const { text, tokens } = state;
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
    await generate(base, { forced: [...tokens.slice(first, index), { ...token, id: rival.id, p: rival.p }] });
  } else await generate({ ...base, text: base.text + rival.text });
  if (dropsOwnText) tell(say("Your own text after this point stays in the draft {name}.", { name }));
}

function adopt(draft, save = false) {
  past = [];
  future = [];
  byId("outcome").textContent = "";
  if (draft?.settings) restoreSettings(draft.settings);
  show(plain(draft?.text ?? ""), { save });
}

const reporting = (action) => (event) => Promise.resolve(action(event)).catch((error) => tell(error.message));

const ACTIONS = {
  "generate click": () => generate(),
  "stop click": () => running?.abort(),
  "retry click": retry,
  "compare click": compare,
  "undo click": () => travel(past, future),
  "redo click": () => travel(future, past),
  "text input": typed,
  "new click": () => drafts.newDraft().then(() => adopt(null)),
  "open click": () => byId("text-file").click(),
  "download click"() {
    const href = URL.createObjectURL(new Blob([state.text], { type: "text/plain;charset=utf-8" }));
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
    adopt({ text }, true);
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
    drafts.remember(state.text, { ...settings });
    if ((await drafts.flush()) && stored) await drafts.discardDraft(old);
  },
};

function pressed(event) {
  const command = event.ctrlKey || event.metaKey;
  const editing = command && event.target === byId("text") && !event.altKey;
  // Keys are named by their place, so that they work under a Russian layout too.
  const redo = event.code === "KeyY" || (event.code === "KeyZ" && event.shiftKey);
  let id = null;
  if (event.key === "Escape" && running) id = "stop";
  else if (command && event.key === "Enter" && byId("text").offsetParent) id = "generate";
  else if (editing && (redo || event.code === "KeyZ")) id = redo && event.key !== "z" ? "redo" : "undo";
  if (!id) return;
  event.preventDefault();
  byId(id).click();
}

export async function mount(element, { words, examples, defaults, presets }) {
  useWords(words);
  linkSettings(defaults, presets, () => drafts.remember(state.text, { ...settings }));
  whenBranched(branch);
  for (const text of examples) {
    const onclick = () => (checkpoint(), show(plain(text)));
    byId("examples").append(make("button", { className: "small", onclick }, text));
  }
  adopt(await drafts.resume().catch((error) => tell(error.message)));
  for (const [key, action] of Object.entries(ACTIONS)) {
    const [id, type] = key.split(" ");
    byId(id).addEventListener(type, reporting(action));
  }
  document.addEventListener("keydown", pressed);
  document.addEventListener("modelchange", measure);
}

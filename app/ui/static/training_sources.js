// The Train tab's left half: the list of sources, what would be read from them, and the form.

import { browse } from "./folders.js";
import { Message } from "./message.js";
import { get, LARGEST_FILE, post, upload } from "./server.js";
import { alertOf, button, byId, choice, draw, encodingOptions, make, notesOf, say, whenDropped } from "./shared.js";

const KINDS = {
  upload: "uploaded",
  path: "on this computer",
  draft: "draft",
  chat: "chat",
};
const READING = ["text_column", "encoding", "line_by_line", "as_is"];
const message = new Message("sources-message");
const KEPT = "solotron-training-1";
// The choices last as the list does. `table` has the columns of a table whose text was not found.
let { speaker = "", table = { names: [], chosen: [] } } = keptChoices();
let latest = 0; // numbers the previews, of which only the last is shown

function keptChoices() {
  try {
    return JSON.parse(localStorage.getItem(KEPT)) ?? {};
  } catch {
    return {};
  }
}

function keepChoices() {
  try {
    localStorage.setItem(KEPT, JSON.stringify({ speaker, table }));
  } catch {
    // The browser's storage is off or full, so they last until the page is closed.
  }
}

/** Drops the choices that no longer fit the sources, and returns whether there were any. */
function dropStaleChoices(found, hasSources) {
  const before = JSON.stringify([speaker, table.chosen]);
  const isKnown = found.speakers.some(([name]) => name === speaker);
  if (!isKnown && (found.speakers.length || !found.error)) speaker = "";
  if (found.columns.length) table.names = found.columns;
  else if (!hasSources || !(found.error || table.chosen.length)) table.names = [];
  table.chosen = table.chosen.filter((name) => table.names.includes(name));
  keepChoices();
  return before !== JSON.stringify([speaker, table.chosen]);
}

const fields = () => byId("training-form").elements;

/** The form as the server takes it. */
export function typed() {
  const values = [...fields()].filter(({ name }) => name).map((one) => [one.name, one.type === "checkbox" ? one.checked : one.value]);
  const named = fields().text_column.value.trim();
  return { ...Object.fromEntries(values), speaker, text_column: named ? [named] : table.names.filter((name) => table.chosen.includes(name)) };
}

/** An action on the list. The list is read again even if it fails halfway. */
const changing = (action) =>
  message.handling(async (...values) => {
    try {
      await action(...values);
    } finally {
      await refresh();
    }
  });

const add = changing((kind, place) => post("training/sources/add", { kind, place }));

const remove = changing(({ kind, place }) => post("training/sources/remove", { kind, place }));

const take = changing(async (files) => {
  const faults = [];
  for (const file of files) {
    if (file.size > LARGEST_FILE) faults.push(say("{name} is over 32 MiB, too large to upload. Add it by its path, or with Browse.", file));
    else if (await isFolder(file)) faults.push(say("{name} is a folder. Add it by its path, or with Browse.", file));
    else await upload("training/sources/upload", file, {});
  }
  if (faults.length) throw new Error(faults.join("\n"));
});

/** A dropped folder looks like a file until it is read. */
const isFolder = (file) => file.arrayBuffer().then(() => false, () => true);

function row(source) {
  const kind = source.missing ? make("span", { className: "missing" }, say("no longer there")) : say(KINDS[source.kind]);
  const removal = Object.assign(button("✕", () => remove(source)), { ariaLabel: say("Remove {name}", source) });
  return make("p", { className: "bar source" }, make("b", { className: "spacer" }, source.name), make("span", { className: "quiet" }, kind), removal);
}

function speakerChoice({ speakers, speaker: found }) {
  if (!speakers.length) return [];
  const options = speakers.map(([name, count]) => [say("{name}, messages: {count}", { name, count }), name]);
  const choose = (name) => {
    speaker = name;
    preview();
  };
  const select = choice(say("Speaker"), [...(found ? [] : [["…", ""]]), ...options], found ?? "", choose);
  return [select, make("p", { className: "quiet" }, say("In a chat, whom the model learns to be"))];
}

function columnChoice() {
  const toggle = (name, checked) => {
    table.chosen = checked ? [...table.chosen, name] : table.chosen.filter((one) => one !== name);
    preview();
  };
  const box = (name) => make("input", { type: "checkbox", checked: table.chosen.includes(name), onchange: ({ target }) => toggle(name, target.checked) });
  const boxes = table.names.map((name) => make("label", { className: "bar" }, box(name), name));
  return boxes.length ? [make("fieldset", { className: "bar" }, make("legend", {}, say("The columns with the text")), ...boxes)] : [];
}

function excerpts({ files }) {
  const cards = files.map(({ name, excerpts }) =>
    make("div", { className: "card" }, make("b", {}, name), ...excerpts.map((text) => make("p", { className: "prose" }, text))),
  );
  return cards.length ? [make("details", { open: true }, make("summary", {}, say("What the model will read")), make("div", { className: "stack excerpts" }, ...cards))] : [];
}

async function preview() {
  const asked = ++latest;
  keepChoices();
  const failed = ({ message }) => ({ error: message, files: [], speakers: [], columns: [], notices: [] });
  const hasSources = byId("training-sources").childElementCount > 0;
  byId("training-preview").ariaBusy = hasSources;
  const found = hasSources ? await post("training/sources/preview", typed()).catch(failed) : failed({ message: "" });
  if (asked !== latest) return;
  byId("training-preview").ariaBusy = false;
  if (dropStaleChoices(found, hasSources)) return preview();
  draw(byId("training-choices"), [found.speakers, found.speaker, table.names], () => [...speakerChoice(found), ...columnChoice()]);
  draw(byId("training-preview"), found, () => [...alertOf(found.error), ...notesOf(found.notices), ...excerpts(found)]);
}

export async function refresh() {
  const found = await get("training/sources").catch((error) => error.away || message.fail(error));
  if (!found?.sources) return;
  const { sources, saved } = found;
  draw(byId("training-sources"), sources, () => sources.map(row));
  const option = ({ kind, place, name }) => new Option(`${name} (${say(KINDS[kind])})`, JSON.stringify([kind, place]));
  draw(byId("training-saved"), saved, () => [new Option(say("Add a draft or a chat"), ""), ...saved.map(option)]);
  Object.assign(byId("training-saved"), { value: "", hidden: !saved.length });
  preview();
}

export function mount() {
  fields().encoding.append(...encodingOptions().map(([text, name]) => new Option(text, name)));
  for (const name of READING) fields()[name].onchange = preview;
  byId("training-choose").onclick = () => byId("training-upload").click();
  byId("training-upload").onchange = async ({ target }) => {
    await take([...target.files]);
    target.value = "";
  };
  whenDropped("training-files", take);
  byId("training-saved").onchange = ({ target }) => target.value && add(...JSON.parse(target.value));
  byId("training-browse").onclick = () => browse(byId("training-path").value, (path) => add("path", path));
  byId("training-path-form").onsubmit = (event) => {
    event.preventDefault();
    changing(addTypedPath)();
  };
}

/** A path that was typed but not added is meant as a source too. */
export async function addTypedPath() {
  const { value } = byId("training-path");
  if (!value.trim()) return;
  await post("training/sources/add", { kind: "path", place: value });
  byId("training-path").value = "";
  await refresh();
}

// Keeps the open draft saved. Until the server has a change, it is also in the browser's storage,
// from where the next page to load sends it on.

import { byId, get, make, post, say, tell } from "./shared.js";

const UNSENT = "solotron.unsent.1."; // the number is this record's format
const OPEN = "solotron.open";
let ticket; // which draft this tab writes to: name, revision, writer, sequence
let unsent = null;
let sending = Promise.resolve();
let timer = null;

export const draftName = () => ticket.name;
export const isStored = () => ticket.stored;

function stash(key, value) {
  try {
    if (value) localStorage.setItem(key, JSON.stringify(value));
    else localStorage.removeItem(key);
  } catch {
    // Storage is full or switched off; the server's copy has to do.
  }
}

function begin(name, revision) {
  const writer = crypto.getRandomValues(new Uint32Array(3)).join("-");
  ticket = { name, revision, writer, sequence: 0, stored: revision > 0 };
  unsent = null;
  byId("draft-name").value = name;
  byId("saved").textContent = "";
  sessionStorage.setItem(OPEN, revision ? name : "");
}

export async function listDrafts() {
  const names = await get("drafts");
  const heading = make("option", { value: "" }, say("Drafts"));
  byId("draft-list").replaceChildren(heading, ...names.map((n) => make("option", { value: n }, n)));
  return names;
}

/** Note a change, and save it soon. */
export function remember(text, settings, delay = 300) {
  if (!text && !ticket.stored) return;
  ticket.sequence += 1;
  unsent = { text, settings };
  stash(UNSENT + ticket.writer, { ...ticket, ...unsent });
  byId("saved").textContent = say("Saving…");
  timer ??= setTimeout(flush, delay);
}

/** Resolves to whether the server has everything. */
export function flush() {
  clearTimeout(timer);
  timer = null;
  return (sending = sending.then(send));
}

async function send() {
  const [own, content] = [ticket, unsent];
  if (!content) return true;
  try {
    const { name } = await post("draft", { ...own, ...content });
    if (own !== ticket) return true;
    if (name !== own.name && own.stored) {
      tell(say("Another tab changed this draft, so yours is now {name}.", { name }));
    }
    if (name !== own.name || !own.stored) {
      if (byId("draft-name").value === own.name) byId("draft-name").value = name;
      Object.assign(own, { name, revision: 0, stored: true });
      sessionStorage.setItem(OPEN, name);
      listDrafts().catch(() => {});
    }
    if (unsent === content) {
      unsent = null;
      stash(UNSENT + own.writer, null);
      byId("saved").textContent = say("Saved");
    }
    return true;
  } catch (error) {
    Object.assign(byId("saved"), { textContent: say("Kept in this browser only"), title: error.message });
    timer ??= setTimeout(flush, 2000);
    return false;
  }
}

export async function openDraft(name) {
  await flush();
  const draft = await get(`draft?name=${encodeURIComponent(name)}`);
  begin(draft.name, draft.revision);
  return draft;
}

export async function newDraft(name = say("Untitled")) {
  await flush();
  begin(name, 0);
}

export const discardDraft = (name) =>
  get(`draft?name=${encodeURIComponent(name)}`, { method: "DELETE" }).then(listDrafts);

/** At page load: deliver what earlier pages could not, then open this tab's draft or the latest. */
export async function resume() {
  let wanted = sessionStorage.getItem(OPEN);
  begin(say("Untitled"), 0);
  for (const key of Object.keys(localStorage).filter((key) => key.startsWith(UNSENT))) {
    const record = localStorage.getItem(key);
    try {
      const draft = JSON.parse(record);
      const { name } = await post("draft", draft);
      if (localStorage.getItem(key) === record) stash(key, null);
      if (!wanted || wanted === draft.name) wanted = name;
    } catch (error) {
      tell(error.message);
    }
  }
  const names = await listDrafts();
  if (wanted === "" || !names.length) return null;
  return openDraft(names.includes(wanted) ? wanted : names[0]);
}

addEventListener("beforeunload", (event) => {
  if (unsent && !localStorage.getItem(UNSENT + ticket.writer)) event.preventDefault();
});

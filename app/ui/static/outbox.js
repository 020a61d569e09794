// Changes to drafts and chats on their way to the server. What it has not taken is put in the browser's
// storage, from where any tab sends it on. The server takes a change twice as once.

import { Fault, post } from "./server.js";

const waiting = new Set();
const refused = new Set(); // keys of stored records that are not tried again until a reload
let queue = Promise.resolve();

const randomHex = () => [...crypto.getRandomValues(new Uint8Array(8))].map((n) => n.toString(16).padStart(2, "0")).join("");

/** Requests about drafts go one at a time, so that their answers cannot cross. */
export function inTurn(work) {
  const result = queue.then(work);
  queue = result.catch(() => {});
  return result;
}

/** One opening of a draft or a chat in one tab. Its revision is 0 until the server has the draft. */
export class Ticket {
  fault = null; // why the latest change was not taken
  #content = null; // gives what is to be saved
  #tooLong = null;
  #stashed = null; // the change that the browser's storage holds

  constructor(kind, { id, name, revision = 0, writer = randomHex(), sequence = 0, newName = null }) {
    Object.assign(this, { kind, id, name, revision, writer, sequence, newName });
  }

  static fresh(kind, name) {
    return new Ticket(kind, { id: randomHex(), name });
  }

  get unsent() {
    return waiting.has(this);
  }

  get keptInBrowser() {
    return this.#stashed === this.#change;
  }

  get #change() {
    return `${this.sequence} ${this.newName}`;
  }

  get #key() {
    return `${this.kind.unsent}${this.kind.format}.${this.writer}`;
  }

  get #record() {
    const { id, name, revision, writer, sequence, newName } = this;
    return { id, name, revision, writer, sequence, newName, ...this.#content?.() };
  }

  /** `tooLong` is the message to give if the server would refuse it. */
  change(content, tooLong) {
    [this.#content, this.#tooLong] = [content, tooLong];
    this.sequence += 1;
    waiting.add(this);
  }

  rename(name) {
    this.newName = name;
    waiting.add(this);
  }

  forget() {
    [this.#content, this.newName, this.fault] = [null, null, null];
    waiting.delete(this);
    storage()?.removeItem(this.#key);
  }

  stash() {
    if (this.keptInBrowser || this.#tooLong) return;
    try {
      localStorage.setItem(this.#key, JSON.stringify(this.#record));
      this.#stashed = this.#change;
    } catch {
      // It is full or switched off, and `keptInBrowser` says so.
    }
  }

  async send(onNews) {
    const [record, change] = [this.#record, this.#change];
    try {
      if (this.#tooLong) throw new Fault(this.#tooLong);
      await deliver(this.kind, record, onNews, ({ id, name, revision }) => Object.assign(this, { id, name, revision }));
      const later = change !== this.#change;
      if (this.sequence === record.sequence) this.#content = null;
      if (this.newName === record.newName) this.newName = null;
      this.fault = null;
      if (!later) this.forget();
      else if (this.#stashed) this.stash();
    } catch (error) {
      this.fault = error;
      this.stash();
    }
  }
}

function storage() {
  try {
    return localStorage;
  } catch {
    return null;
  }
}

/** Calls `onReceipt` after each step, and `onNews(record, receipt, refusal)` after the last. */
async function deliver({ route, holds }, record, onNews, onReceipt = () => {}) {
  let [receipt, refusal] = [record, null];
  if (holds in record) onReceipt((receipt = await post(route, record)));
  try {
    if (record.newName) onReceipt((receipt = await post(`${route}/rename`, { ...receipt, name: record.newName })));
  } catch (error) {
    if (error.away) throw error;
    refusal = error;
  }
  onNews(record, receipt, refusal);
}

/** What other tabs and earlier pages have left. */
async function sendStored(kind, onNews) {
  const own = [...waiting].map(({ writer }) => writer);
  for (const key of Object.keys(storage() ?? {})) {
    const [format, writer] = key.slice(kind.unsent.length).split(".");
    if (!key.startsWith(kind.unsent) || format > kind.format || own.includes(writer) || refused.has(key)) continue;
    const stored = localStorage.getItem(key);
    try {
      if (stored) await deliver(kind, JSON.parse(stored), onNews);
      if (localStorage.getItem(key) === stored) localStorage.removeItem(key);
    } catch (error) {
      if (error.away) return;
      refused.add(key);
      onNews({}, {}, error);
    }
  }
}

/** Takes over the stored record of the draft `id`, or any if that is null, which the server has not taken. */
export function adoptStored(kind, id) {
  for (const key of Object.keys(storage() ?? {})) {
    if (!key.startsWith(kind.unsent) || key.slice(kind.unsent.length).split(".")[0] > kind.format || refused.has(key)) continue;
    const record = JSON.parse(localStorage.getItem(key));
    if (!record.id || !(kind.holds in record) || (id !== null && record.id !== id)) continue;
    const ticket = new Ticket(kind, { ...record, writer: undefined, sequence: 0 });
    return { record, ticket, release: () => ticket.keptInBrowser && localStorage.removeItem(key) };
  }
  return null;
}

/** To be called in turn. */
export async function sendAll(kind, onNews, onOthersNews) {
  for (const ticket of [...waiting]) if (ticket.kind === kind) await ticket.send(onNews);
  await sendStored(kind, onOthersNews);
}

export const leftWaiting = (open) => [...waiting].filter((ticket) => ticket !== open && ticket.kind === open.kind && ticket.fault);

const stashAll = () => waiting.forEach((ticket) => ticket.stash());

document.addEventListener("visibilitychange", () => document.hidden && stashAll());
addEventListener("pagehide", stashAll);
addEventListener("beforeunload", (event) => {
  stashAll();
  if ([...waiting].some((ticket) => !ticket.keptInBrowser)) event.preventDefault();
});

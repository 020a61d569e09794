// Which draft or chat is open, and keeping it in step with the server. It follows another tab's
// changes while it has none of its own.

import { drawDrafts } from "./draft_bar.js";
import { adoptStored, inTurn, sendAll, Ticket } from "./outbox.js";
import { get, post } from "./server.js";
import { say } from "./shared.js";

export class Drafts {
  lists = { kept: [], deleted: [] };
  chosen = null; // the id of one that is being opened
  gone = false; // another tab has deleted the open one
  #editor;
  #timer = null;
  #wanted;
  #isResuming = false;

  /** `kind` is from kinds.js. `editor` is {content(), size(), writer, message, adopt(draft), longest}. */
  constructor(kind, editor) {
    this.kind = kind;
    this.ticket = Ticket.fresh(kind, say("Untitled"));
    this.#editor = editor;
    this.#wanted = sessionStorage.getItem(kind.open);
  }

  get name() {
    return this.ticket.newName ?? this.ticket.name;
  }

  get #tooLong() {
    const { size, longest } = this.#editor;
    return size() <= longest ? null : say(this.kind.tooLong, { longest });
  }

  /** At page load: deliver what earlier pages could not, then open this tab's draft or the latest. */
  async resume() {
    this.#isResuming = true;
    await this.sync();
    this.#isResuming = false;
    if (this.#showUnsent()) return;
    const readable = this.lists.kept.filter(({ unreadable }) => !unreadable);
    const entry = readable.find(({ id, name }) => [id, name].includes(this.#wanted)) ?? readable[0];
    if (entry && this.#wanted !== "") await this.open(entry.id);
    else this.startNew();
  }

  /** Opens what this tab had typed before a reload, if the server still cannot take it. */
  #showUnsent() {
    const found = this.#wanted === "" ? null : adoptStored(this.kind, this.#wanted);
    if (!found) return false;
    this.#begin(found.ticket, found.record);
    this.changed();
    found.ticket.stash();
    found.release();
    return true;
  }

  changed() {
    const { content, size, writer } = this.#editor;
    this.ticket.change(content(), this.#tooLong);
    this.#remember();
    const delay = (writer.running ? 2000 : 300) + size() / 500;
    this.#timer ??= setTimeout(() => this.sync(), delay);
    drawDrafts(this);
  }

  /** Unless a save is due anyway. */
  syncIfIdle() {
    if (this.#timer === null && !this.#editor.writer.running) this.sync();
  }

  /** Send what is waiting, and learn what has changed elsewhere. */
  sync() {
    clearTimeout(this.#timer);
    this.#timer = null;
    return inTurn(async () => {
      await this.#send();
      await this.#follow().catch(() => {}); // the header tells of a server that is away
      drawDrafts(this);
    });
  }

  startNew(name = say("Untitled"), draft = {}) {
    this.#refuseIfTooLong();
    this.#begin(Ticket.fresh(this.kind, name), draft);
    if (draft.text) this.changed();
  }

  open(id) {
    return this.#step(async () => {
      const draft = await get(this.kind.route, { id });
      this.#refuseIfTooLong();
      await this.#editor.writer.stop();
      this.#begin(new Ticket(this.kind, { ...draft, writer: undefined, sequence: 0 }), draft);
    });
  }

  /** Like the text, the name waits for a server that is away. */
  rename(name) {
    if (!name || name === this.name) return drawDrafts(this);
    if (!this.ticket.revision || this.gone) this.changed();
    this.ticket.rename(name);
    return this.sync();
  }

  /** Resolves to what `restore` takes, or to null if there was nothing to keep. */
  delete() {
    const { ticket } = this;
    return this.#step(async () => {
      if (ticket.fault) throw ticket.fault;
      const { id, revision } = ticket;
      const deleted = revision && !this.gone ? await post(`${this.kind.route}/delete`, { id, revision }) : null;
      await this.#editor.writer.stop();
      if (ticket === this.ticket) this.#begin(Ticket.fresh(this.kind, say("Untitled")), {});
      return deleted;
    });
  }

  async restore({ id, revision }) {
    const restored = await this.#step(() => post(`${this.kind.route}/restore`, { id, revision }));
    await this.open(restored.id);
  }

  /** Do `work` once the server has all that it can be given. */
  #step(work) {
    return inTurn(() => this.#send().then(work)).finally(() => this.sync());
  }

  #refuseIfTooLong() {
    if (this.#tooLong) throw new Error(this.#tooLong);
  }

  #begin(ticket, draft) {
    [this.ticket, this.gone] = [ticket, false];
    this.#remember();
    this.#editor.adopt(draft);
    drawDrafts(this);
  }

  #remember() {
    const { id, revision, unsent } = this.ticket;
    sessionStorage.setItem(this.kind.open, revision || unsent ? id : "");
  }

  #send() {
    const onNews = (record, receipt, refusal) => {
      const { message } = this.#editor;
      if (this.#wanted && [record.id, record.name].includes(this.#wanted)) this.#wanted = receipt.id;
      if (record.writer === this.ticket.writer) this.#remember();
      if (refusal) message.tell(refusal.message);
      else if (record.id && receipt.id !== record.id) {
        message.tell(say(this.kind.copied, receipt));
      } else if (!record.revision && !record.newName && receipt.name !== record.name && record.name !== say("Untitled")) {
        message.add(say(this.kind.numbered, receipt));
      }
    };
    // A stored record is this tab's own only at page load. Later it is another tab's, which learns the news itself.
    return sendAll(this.kind, onNews, (...news) => (this.#isResuming || news[2]) && onNews(...news));
  }

  async #follow() {
    const { ticket } = this;
    if (this.#editor.writer.running) return;
    this.lists = await get(`${this.kind.route}s`);
    const entry = this.lists.kept.find(({ id }) => id === ticket.id);
    const idle = () => ticket === this.ticket && !ticket.unsent && !this.#editor.writer.running;
    if (!ticket.revision || !idle()) return;
    this.gone = !entry;
    if (entry?.unreadable) return this.changed(); // what this tab holds is saved beside it
    if (entry) ticket.name = entry.name;
    if (!entry || entry.revision === ticket.revision) return;
    const draft = await get(this.kind.route, { id: entry.id });
    if (idle()) this.#begin(new Ticket(this.kind, { ...draft, writer: undefined, sequence: 0 }), draft);
  }
}

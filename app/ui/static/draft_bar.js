// The bar above the text: the draft's name, whether it is saved, the list, and the deleted ones.

import { leftWaiting } from "./outbox.js";
import { alertOf, button, byId, draw, encodingChoice, make, say, whenFileChosen } from "./shared.js";
import { upload } from "./server.js";

let restore;
let naming = false; // a new name is being typed

function label({ ticket, gone }) {
  if (!ticket.unsent) return gone ? say("Deleted in another tab") : ticket.revision ? say("Saved") : "";
  if (!ticket.fault) return say("Saving…");
  return ticket.keptInBrowser ? say("Kept in this browser only") : say("Not saved");
}

function faults({ ticket }) {
  const others = leftWaiting(ticket);
  const { fault } = [ticket, ...others].find((one) => one.fault) ?? {};
  const names = others.map(({ name, newName }) => newName ?? name).join(", ");
  const atRisk = [ticket, ...others].some((one) => one.fault?.away && !one.keptInBrowser);
  const parts = [
    fault?.message,
    names && say("Also waiting to be saved: {names}.", { names }),
    atRisk && say("Keep this tab open, or download the text."),
  ];
  return parts.filter(Boolean).join(" ");
}

function deletedItem(entry) {
  const about = make("span", { className: "spacer" }, make("b", {}, entry.name), " ", make("span", { className: "quiet" }, entry.beginning));
  return make("li", { className: "bar" }, about, button(say("Restore"), () => restore(entry)));
}

export function drawDrafts(drafts) {
  const { ticket, lists, name } = drafts;
  if (!naming && byId("draft-name").value !== name) byId("draft-name").value = name;
  draw(byId("saved"), label(drafts), () => [label(drafts)]);
  draw(byId("save-fault"), faults(drafts), () => alertOf(faults(drafts)));

  const options = lists.kept.map((entry) => [entry.id, entry.unreadable ? say("{name} (cannot be read)", entry) : entry.name]);
  if (!options.some(([id]) => id === ticket.id)) options.unshift([ticket.id, name]);
  draw(byId("draft-list"), options, () => options.map(([value, text]) => make("option", { value }, text)));
  byId("draft-list").value = drafts.chosen ?? ticket.id;

  byId("deleted").hidden = !lists.deleted.length;
  draw(byId("deleted-count"), lists.deleted.length, () => [String(lists.deleted.length)]);
  draw(byId("deleted-list"), lists.deleted, () => lists.deleted.map(deletedItem));
}

function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "text/plain;charset=utf-8" }));
  make("a", { href, download: `${name}.txt` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 10000);
}

export function mountDraftBar(drafts, history, message) {
  /** `ticket` is that of the draft which an earlier reading of the file began. */
  async function read(file, chosen = "", ticket = null) {
    const again = (encoding) => read(file, encoding, ticket);
    try {
      const { text, encoding, notes } = await upload("decode", file, { encoding: chosen });
      if (ticket === drafts.ticket) history.type(text, text.length);
      else drafts.startNew(file.name.replace(/\.\w+$/, "").slice(0, 180).toWellFormed() || undefined, { text });
      ticket = drafts.ticket;
      const note = say("{name} was read as {encoding}. If the text looks wrong, choose another.", { name: file.name, encoding });
      if (encoding) message.mention([note, ...notes].join(" "), encodingChoice(encoding, again));
      else if (notes.length) message.mention(notes.join(" "));
      else message.clear();
    } catch (error) {
      message.fail(error, ...(error.away ? [] : [encodingChoice(chosen || null, again)]));
    }
  }

  async function remove() {
    const { name } = drafts;
    const deleted = await drafts.delete();
    if (deleted) message.tell(say("{name} is deleted.", { name }), button(say("Restore"), () => restore(deleted)));
  }

  /** The arrow keys may have moved on before the draft is here. */
  async function open(id) {
    drafts.chosen = id;
    await drafts.open(id).finally(() => {
      if (drafts.chosen === id) drafts.chosen = null;
      drawDrafts(drafts);
    });
  }

  restore = message.handling((entry) => drafts.restore(entry));
  byId("new").onclick = message.handling(() => drafts.startNew());
  byId("open").onclick = () => byId("text-file").click();
  byId("download").onclick = () => download(drafts.name, history.state.text);
  byId("delete").onclick = message.handling(remove);
  byId("draft-list").onchange = message.handling(({ target }) => open(target.value));
  byId("draft-name").oninput = () => (naming = true);
  byId("draft-name").onblur = () => (naming = false);
  byId("draft-name").onchange = message.handling(({ target }) => {
    naming = false;
    return drafts.rename(target.value.trim().toWellFormed());
  });
  whenFileChosen("text-file", read);
}

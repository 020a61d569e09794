// The bar above a draft or a chat: its name, whether it is saved, the list, and the deleted ones.

import { leftWaiting } from "./outbox.js";
import { alertOf, button, byId, draw, make, say } from "./shared.js";

const bars = new WeakMap(); // by `Drafts`: its `restore`, and whether a new name is being typed (`naming`)

const partsOf = ({ kind }) => (id) => byId(kind.prefix + id);

function label(drafts) {
  const { ticket, gone } = drafts;
  if (bars.get(drafts).naming) return say("Press Enter to save the name");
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

function deletedItem(entry, restore) {
  const about = make("span", { className: "spacer" }, make("b", {}, entry.name), " ", make("span", { className: "quiet" }, entry.beginning));
  return make("li", { className: "bar" }, about, button(say("Restore"), () => restore(entry)));
}

export function drawDrafts(drafts) {
  const { ticket, lists, name } = drafts;
  const [part, { naming, restore }] = [partsOf(drafts), bars.get(drafts)];
  if (!naming && part("draft-name").value !== name) part("draft-name").value = name;
  draw(part("saved"), label(drafts), () => [label(drafts)]);
  draw(part("save-fault"), faults(drafts), () => alertOf(faults(drafts)));

  const options = lists.kept.map((entry) => [entry.id, entry.unreadable ? say("{name} (cannot be read)", entry) : entry.name]);
  if (!options.some(([id]) => id === ticket.id)) options.unshift([ticket.id, name]);
  draw(part("draft-list"), options, () => options.map(([value, text]) => make("option", { value }, text)));
  part("draft-list").value = drafts.chosen ?? ticket.id;

  part("deleted").hidden = !lists.deleted.length;
  draw(part("deleted-count"), lists.deleted.length, () => [String(lists.deleted.length)]);
  draw(part("deleted-list"), lists.deleted, () => lists.deleted.map((entry) => deletedItem(entry, restore)));
}

export function mountDraftBar(drafts, message) {
  const [part, restore] = [partsOf(drafts), message.handling((entry) => drafts.restore(entry))];
  const bar = { restore, naming: false };
  bars.set(drafts, bar);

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

  /** A typed name also counts when the field or the page is left. */
  function confirmName() {
    if (!bar.naming) return;
    bar.naming = false;
    message.handling(() => drafts.rename(part("draft-name").value.trim().toWellFormed()))();
  }

  part("new").onclick = message.handling(() => drafts.startNew());
  part("delete").onclick = message.handling(remove);
  part("draft-list").onchange = message.handling(({ target }) => open(target.value));
  part("draft-name").oninput = () => {
    bar.naming = true;
    drawDrafts(drafts);
  };
  part("draft-name").onkeydown = ({ key, isComposing }) => {
    if (key === "Enter" && !isComposing) confirmName();
  };
  part("draft-name").onblur = confirmName;
  addEventListener("pagehide", () => {
    confirmName();
    if (drafts.ticket.unsent) drafts.ticket.stash();
  });
}

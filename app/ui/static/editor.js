// The Write tab: it joins the history to the writer, the view, the settings and the drafts.

import { Area } from "./area.js";
import { mountDraftBar } from "./draft_bar.js";
import { mountDraftFiles } from "./draft_files.js";
import { Drafts } from "./drafts.js";
import { History } from "./history.js";
import { DRAFT } from "./kinds.js";
import { Message } from "./message.js";
import { on, server } from "./server.js";
import { SettingsPanel } from "./settings.js";
import { button, byId, isShown, say } from "./shared.js";
import { TokenView } from "./tokens.js";
import { View } from "./view.js";
import { Writer } from "./writer.js";

export const history = new History(changed);
const writer = new Writer(history, () => view.draw());
const message = new Message("message");
const fileNotice = new Message("file-notice");
let area, view, panel, drafts;

function changed(toSave) {
  if (toSave) drafts.changed();
  if (!writer.running) {
    [writer.progress, view.listing] = [null, false];
    if (toSave) message.clearPassing();
    view.draw();
  }
  panel.draw();
}

const moveCaret = (caret) => writer.running || history.moveCaret(caret);

/** The notice that later text has left with its take, if that has happened since the state `before`. */
function putAside(before) {
  const fresh = [...history.state.branches].filter(([take, branch]) => before.branches.get(take) !== branch);
  return fresh.length ? [say("Your edits and the later text stay with the earlier continuation. ‹ and › bring them back.")] : [];
}

/** An action on the text, at the caret. */
function acting(action) {
  return message.handling(async (...values) => {
    moveCaret(area.caret);
    view.listing &&= action === toggleListing;
    if (WRITING.includes(action)) area.takeFocus();
    const before = history.state;
    try {
      const notices = [...((await action(...values)) ?? []), ...(MOVING.includes(action) ? [] : putAside(before))];
      if (notices.length) message.mention(notices.join("\n"));
    } catch (error) {
      panel.blame(error.setting);
      throw error;
    }
  });
}

function step(by) {
  const current = history.headOf(history.current);
  history.keepOriginal(current);
  const takes = history.rivalsOf(current);
  const at = current.take ? takes.indexOf(current.take) + by : Math.min(by, 0);
  history.choose(current, takes.at(at % takes.length));
}

function toggleListing() {
  view.listing = !view.listing;
  view.draw();
}

async function keep(passage, take) {
  await writer.stop();
  if (take.text) history.choose(passage, take);
  byId("sheet").scrollIntoView({ block: "nearest" });
}

const ACTIONS = {
  generate: () => writer.generate(),
  stop: () => writer.stop(),
  retry: () => writer.retry(),
  compare: () => writer.compare(),
  undo: () => history.undo(),
  redo: () => history.redo(),
  earlier: () => step(-1),
  later: () => step(1),
  takes: toggleListing,
  "to-the-end": () => moveCaret(history.state.text.length),
};

const WRITING = [ACTIONS.generate, ACTIONS.stop, ACTIONS.retry, ACTIONS.compare, keep];
const MOVING = [ACTIONS.undo, ACTIONS.redo];

/** The button that a key stands for. Letters go by their place, so they work in a Russian layout too. */
function shortcut(event) {
  if (event.key === "Escape") return writer.running && "stop";
  if (!(event.ctrlKey || event.metaKey) || event.altKey) return null;
  if (event.key === "Enter") return "generate";
  const typedIn = "textarea:not(#text), input:not([type=radio], [type=checkbox], [type=range])";
  if (event.target.matches(typedIn)) return null; // those undo for themselves
  const letter = /^[a-z]$/i.test(event.key) ? event.key.toLowerCase() : event.code.replace("Key", "").toLowerCase();
  return { z: event.shiftKey ? "redo" : "undo", y: "redo" }[letter];
}

function press(event, id) {
  if (!id) return;
  event.preventDefault();
  byId(id).click();
}

function adopt(draft) {
  area.reset();
  fileNotice.clear();
  document.dispatchEvent(new Event("draftchange"));
  history.begin(draft, panel.complete(draft.settings));
}

export async function mount({ examples, longest, ...controls }) {
  const tokens = new TokenView(acting((...picked) => writer.pick(...picked)));
  area = new Area({ onType: (...typed) => history.type(...typed), onCaret: moveCaret });
  view = new View(history, writer, area, tokens, acting(keep));
  panel = new SettingsPanel(history, controls);
  drafts = new Drafts(DRAFT, { content: () => history.content, size: () => history.state.text.length, writer, message, adopt, longest });

  byId("examples").append(...examples.map((text) => button(text, () => history.type(text, text.length))));
  for (const [id, action] of Object.entries(ACTIONS)) byId(id).onclick = acting(action);
  mountDraftBar(drafts, message);
  mountDraftFiles(drafts, history, writer, message, fileNotice);
  await drafts.resume().catch((error) => (drafts.startNew(), message.fail(error)));

  on("keydown", (event) => isShown("text") && press(event, shortcut(event)));
  byId("text").onbeforeinput = (event) => press(event, { historyUndo: "undo", historyRedo: "redo" }[event.inputType]);
  byId("prompt-view").ontoggle = () => view.draw();
  on("modelchange", () => view.draw());
  on("status", () => server.fault || drafts.syncIfIdle());
}

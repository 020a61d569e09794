// The Chat tab: it joins the conversation to its list of messages, its settings and its saved chats.

import { Conversation } from "./conversation.js";
import { mountDraftBar } from "./draft_bar.js";
import { Drafts } from "./drafts.js";
import { CHAT } from "./kinds.js";
import { Message } from "./message.js";
import { on, server } from "./server.js";
import { controlOf } from "./settings.js";
import { byId, download, isShown, say } from "./shared.js";
import { TurnList } from "./turns.js";

const TYPED = "solotron.typed"; // what is in this tab's message box
const conversation = new Conversation(changed);
const message = new Message("chat-message");
const list = new TurnList(message.handling(edit));
let chats, controls;

function changed(toSave) {
  if (toSave && (conversation.messages.length || chats.ticket.revision || chats.ticket.unsent)) chats.changed();
  const { running, turns, system, endsInReply, canUndo } = conversation;
  list.draw(turns, running);
  if (byId("system").value !== system) byId("system").value = system;
  byId("chat-draft-bar").disabled = running;
  for (const { show } of controls) show();
  const enabled = { send: !running, stop: running, retry: !running && turns.length, continue: !running && endsInReply, undo: !running && canUndo };
  for (const [name, isEnabled] of Object.entries(enabled)) byId(`chat-${name}`).disabled = !isEnabled;
}

async function reply(turns) {
  const notices = await conversation.reply(turns);
  if (notices.length) message.tell(notices.join(" "));
}

/** A name that no other chat has, from the first words of a message. */
function nameFrom(text) {
  const words = text.trim().replace(/\s+/g, " ");
  const stem = (words.length > 40 ? words.slice(0, 41).replace(/ \S*$/, "") : words).toWellFormed();
  const taken = new Set(chats.lists.kept.map(({ name }) => name));
  let name = stem;
  for (let number = 2; taken.has(name); number++) name = `${stem} (${number})`;
  return name;
}

function send() {
  const content = byId("question").value.trim().toWellFormed();
  if (conversation.running || !content) return;
  const isUnnamed = !conversation.turns.length && chats.name.startsWith(say("Untitled"));
  conversation.change([...conversation.turns, { role: "user", content }]);
  type("");
  if (isUnnamed) chats.rename(nameFrom(content));
  return reply();
}

/** A changed question gets a new reply. If more was said after that, the chat goes on as a copy. */
function edit(place, content) {
  const { turns, system, settings } = conversation;
  const edited = { ...turns[place], content };
  if (edited.role !== "user") return conversation.change(turns.with(place, edited));
  if (place < turns.length - 2) {
    const { name } = chats;
    chats.startNew(nameFrom(name.replace(/ \(\d+\)$/, "")), { messages: [{ role: "system", content: system }], settings });
    message.tell(say("The chat continues as a copy. The earlier one is kept as {name}.", { name }));
  }
  conversation.change([...turns.slice(0, place), edited]);
  return reply();
}

function type(text) {
  byId("question").value = text;
  sessionStorage.setItem(TYPED, text);
}

const ACTIONS = {
  send,
  stop: () => conversation.stop(),
  retry: () => reply(conversation.turns.slice(0, conversation.endsInReply ? -1 : undefined)),
  continue: () => reply(),
  undo: () => conversation.undo(),
  download: () => download(`${chats.name}.jsonl`, `${JSON.stringify({ messages: conversation.messages })}\n`),
};

function sendOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("chat-send").click();
}

export async function mount({ fields, longest }) {
  const defaults = Object.fromEntries(fields.map(({ name, value }) => [name, value]));
  const adopt = ({ messages = [], settings }) => conversation.begin(messages, { ...defaults, ...settings });
  const content = () => conversation.content;
  chats = new Drafts(CHAT, { content, size: () => conversation.size, writer: conversation, message, adopt, longest });
  controls = fields.map((field) => controlOf(field, conversation, "chat-"));
  byId("chat-settings").append(...controls.map(({ element }) => element));

  for (const [name, action] of Object.entries(ACTIONS)) byId(`chat-${name}`).onclick = message.handling(action);
  byId("system").oninput = ({ target }) => conversation.setSystem(target.value);
  Object.assign(byId("question"), { onkeydown: sendOnEnter, oninput: ({ target }) => sessionStorage.setItem(TYPED, target.value) });
  type(sessionStorage.getItem(TYPED) ?? "");
  mountDraftBar(chats, message);
  await chats.resume().catch((error) => {
    chats.startNew();
    message.fail(error);
  });

  on("keydown", ({ key }) => key === "Escape" && isShown("turns") && conversation.stop());
  on("status", () => {
    byId("chat-base-model").hidden = server.state !== "ready" || server.chats;
    if (!server.fault && (isShown("turns") || chats.ticket.unsent)) chats.syncIfIdle();
  });
}

// A chat's messages and settings, and getting a reply. Messages are replaced, never changed.

import { Fault, lines, noAnswer, request } from "./server.js";
import { say } from "./shared.js";
import { Stoppable } from "./stoppable.js";

const isEmpty = ({ content, reasoning_content }) => !content && !reasoning_content;

export class Conversation extends Stoppable {
  system = "";
  turns = [];
  settings = {};
  #earlier = []; // the turns before each change that can be undone
  #onChange;

  /** `onChange(toSave)` is called after every change. */
  constructor(onChange) {
    super();
    this.#onChange = onChange;
  }

  get canUndo() {
    return this.#earlier.length > 0;
  }

  get endsInReply() {
    return this.turns.at(-1)?.role === "assistant";
  }

  get size() {
    return this.turns.reduce((sum, { content }) => sum + content.length, this.system.length);
  }

  get messages() {
    const system = this.system.trim() ? [{ role: "system", content: this.system }] : [];
    return [...system, ...this.turns.filter((turn) => !isEmpty(turn))];
  }

  /** Gives a function for what is to be saved, which still holds once another chat is open. */
  get content() {
    const saved = { messages: this.messages, settings: this.settings };
    return () => saved;
  }

  begin(messages, settings) {
    const hasSystem = messages[0]?.role === "system";
    Object.assign(this, { system: hasSystem ? messages[0].content : "", turns: messages.slice(Number(hasSystem)), settings });
    this.#earlier = [];
    this.#onChange(false);
  }

  set(settings) {
    this.settings = { ...this.settings, ...settings };
    this.#onChange(true);
  }

  setSystem(text) {
    this.system = text.toWellFormed();
    this.#onChange(true);
  }

  /** A change that Undo takes back. */
  change(turns) {
    this.#earlier.push(this.turns);
    this.#show(turns);
  }

  undo() {
    this.#show(this.#earlier.pop());
  }

  /** Replies to `turns`, or continues a last reply among them. Resolves to the notices. */
  async reply(turns = this.turns) {
    if (this.running) return [];
    return this.run(() => this.#stream(turns), () => this.#onChange(false));
  }

  #show(turns) {
    this.turns = turns;
    this.#onChange(true);
  }

  /** If no text comes, the chat is left as it was. */
  async #stream(turns) {
    const [before, signal, notices] = [this.turns, this.signal, []];
    const continues = turns.at(-1).role === "assistant";
    const [earlier, begun] = continues ? [turns.slice(0, -1), turns.at(-1)] : [turns, { role: "assistant", content: "" }];
    let [answer, end] = [begun, null];
    this.turns = [...earlier, answer];
    this.#onChange(false);
    try {
      const body = JSON.stringify({ messages: this.messages, settings: this.settings });
      for await (const events of lines(await request("reply", { method: "POST", body, signal }))) {
        for (const event of events) {
          if (event.error) throw new Fault(event.error.message, event.error);
          if (event.notice) notices.push(event.notice);
          if (event.text) answer = { ...answer, content: answer.content + event.text };
          if (event.reasoning) answer = { ...answer, reasoning_content: (answer.reasoning_content ?? "") + event.reasoning };
          end ??= event.end;
        }
        if (answer !== begun) this.#show([...earlier, answer]);
      }
      if (!end || end === "cancelled") throw noAnswer(); // a server that shuts down cancels its work
    } catch (error) {
      if (!signal.aborted) throw error instanceof Fault ? error : noAnswer();
    } finally {
      if (answer === begun) this.#show(before);
      else if (before.at(-1).role === "assistant") this.#earlier.push(before);
    }
    if (end === "length") notices.push(say("The reply has reached the length limit. Press Continue to add to it."));
    else if (end && answer === begun) notices.push(say("The model has nothing to add."));
    return notices;
  }
}

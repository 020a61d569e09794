// A line for the latest error or notice of a tab. It comes into view, and goes when it is past.

import { on } from "./server.js";
import { button, byId, make, say } from "./shared.js";

export class Message {
  #id;
  #passing = false;

  constructor(id) {
    this.#id = id;
    for (const event of ["reconnect", "modelchange"]) on(event, () => this.clearPassing());
  }

  /** It stays until the next action. `parts` are texts and elements. */
  tell(...parts) {
    this.#show("note", false, parts);
  }

  /** It goes as soon as anything changes. */
  mention(...parts) {
    this.#show("note", true, parts);
  }

  /** Asks before something is erased for good. */
  confirmErasing(question, erase) {
    this.tell(question, button(say("Erase"), erase), button(say("Cancel"), () => this.clear()));
  }

  /** Beside what is there. */
  add(text) {
    this.#show("note", this.#passing, [...byId(this.#id).childNodes, make("span", {}, text)]);
  }

  fail(error, ...parts) {
    this.#show("failure", true, [error.message, ...parts]);
  }

  clear() {
    if (!byId(this.#id).hidden) this.#show("", false, []);
  }

  clearPassing() {
    if (this.#passing) this.clear();
  }

  /** An event handler that clears the line, does `action` and shows its failure. */
  handling(action) {
    return async (...values) => {
      this.clear();
      try {
        await action(...values);
      } catch (error) {
        this.fail(error);
      }
    };
  }

  #show(kind, passing, parts) {
    const element = byId(this.#id);
    this.#passing = passing;
    Object.assign(element, { className: `bar ${kind}`, hidden: !parts.length });
    element.replaceChildren(...parts);
    element.scrollIntoView({ block: "nearest" });
  }
}

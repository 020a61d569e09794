// A chat's messages on the screen. A message's element lasts while it streams, so that a selection or
// an opened reasoning stays.

import { button, byId, make, say } from "./shared.js";

const ROLES = { user: "You", assistant: "Model" };

function setText(element, text) {
  const shown = element.textContent;
  if (!text.startsWith(shown)) element.textContent = text;
  else if (text !== shown) element.append(text.slice(shown.length));
}

class TurnView {
  #text = make("p", { className: "prose" });
  #reasoning = make("p", { className: "prose" });
  #folded = make("details", {}, make("summary", { className: "quiet" }, say("Reasoning")), this.#reasoning);
  #label = make("span", { className: "quiet spacer" });
  #edit = button(say("Edit"), () => this.#beginEditing(), "link");
  #form = null;
  #turn;
  #onEdit;

  constructor(onEdit) {
    this.#onEdit = onEdit;
    this.element = make("div", {}, make("div", { className: "bar" }, this.#label, this.#edit), this.#folded, this.#text);
  }

  draw(turn, running, isLast) {
    if (turn !== this.#turn) this.#endEditing();
    if (this.#form) this.#form.disabled = running;
    this.#turn = turn;
    this.element.className = `card turn ${turn.role === "user" ? "user" : "assistant"}`;
    setText(this.#label, turn.role in ROLES ? say(ROLES[turn.role]) : turn.role);
    setText(this.#text, turn.content);
    setText(this.#reasoning, turn.reasoning_content ?? "");
    this.#text.classList.toggle("waiting", running && isLast);
    this.#folded.hidden = !turn.reasoning_content;
    this.#edit.disabled = running;
  }

  #beginEditing() {
    const { role, content } = this.#turn;
    const box = make("textarea", { value: content, rows: 4, ariaLabel: say("Edit") });
    const keep = () => box.value.trim() && this.#onEdit(box.value.toWellFormed());
    const buttons = [button(say(role === "user" ? "Send" : "Save"), keep), button(say("Cancel"), () => this.#endEditing())];
    this.#form = make("fieldset", { className: "stack" }, box, make("div", { className: "bar" }, ...buttons));
    this.#text.hidden = this.#edit.hidden = true;
    this.element.append(this.#form);
    box.focus();
  }

  #endEditing() {
    this.#form?.remove();
    this.#form = null;
    this.#text.hidden = this.#edit.hidden = false;
  }
}

export class TurnList {
  #views = [];
  #onEdit;

  /** `onEdit(place, text)` is called when an edit is confirmed. */
  constructor(onEdit) {
    this.#onEdit = onEdit;
  }

  /** It follows the end of the chat, unless the reader has scrolled away from it. */
  draw(turns, running) {
    const list = byId("turns");
    const follows = turns.length !== this.#views.length || list.scrollHeight - list.scrollTop - list.clientHeight < 40;
    for (const view of this.#views.splice(turns.length)) view.element.remove();
    turns.forEach((turn, place) => {
      if (!this.#views[place]) {
        this.#views.push(new TurnView((text) => this.#onEdit(place, text)));
        list.append(this.#views[place].element);
      }
      this.#views[place].draw(turn, running, place === turns.length - 1);
    });
    if (follows) list.scrollTop = list.scrollHeight;
  }
}

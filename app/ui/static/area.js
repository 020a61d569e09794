// The text field. A browser's work for each key grows with all that a field holds, so of a long
// draft it holds only the part around the caret.

import { Backdrop } from "./backdrop.js";
import { byId, say } from "./shared.js";

const LONG = 80_000; // characters
const REACH = 15_000; // of a part, to either side of the caret

/** A little after `at`: where a paragraph begins, or else a word, or else a character. */
function cutNear(text, at) {
  if (at <= 0 || at >= text.length) return Math.min(Math.max(at, 0), text.length);
  const ahead = text.slice(at, at + 2000);
  return at + (ahead.indexOf("\n") + 1 || ahead.indexOf(" ") + 1 || Number(/^[\udc00-\udfff]/.test(ahead)));
}

export class Area {
  #field = byId("text");
  #backdrop = new Backdrop(byId("backdrop"));
  #drawn; // the arguments of the latest `draw`
  #before = 0; // how many characters of the draft are left out at its beginning
  #after = 0; // and at its end
  #whole = false; // asked for, so as to search or copy all of it

  constructor({ onType, onCaret }) {
    const field = this.#field;
    this.draw({ text: "", caret: 0, passages: [] }, null, true);
    let selection = null; // what the next input replaces
    field.addEventListener("beforeinput", ({ inputType }) => {
      const replaces = /^(insert(?!FromDrop|Replacement|Composition)|delete(?!ByDrag))/.test(inputType);
      selection = replaces ? { from: this.#before + field.selectionStart, to: this.#fieldsCaret } : null;
    });
    field.oninput = () => {
      const [{ text }, selected] = [this.#drawn.state, selection];
      selection = null;
      onType(text.slice(0, this.#before) + field.value + text.slice(text.length - this.#after), this.#fieldsCaret, selected);
    };
    field.onblur = () => onCaret(this.#fieldsCaret);
    field.onscroll = () => (byId("backdrop").scrollTop = field.scrollTop);
    document.addEventListener("selectionchange", () => onCaret(this.caret));
    document.addEventListener("keydown", (event) => this.#pressed(event, onCaret));
    byId("part-earlier").onclick = () => onCaret(this.#before);
    byId("part-later").onclick = () => onCaret(this.#drawn.state.text.length - this.#after);
    byId("part-place").oninput = ({ target }) => onCaret(cutNear(this.#drawn.state.text, target.valueAsNumber));
    byId("part-whole").onclick = () => this.#showWhole(!this.#whole);
  }

  get caret() {
    // Chromium moves the caret of a field without focus by itself, a moment after a script has set it.
    const { caret } = this.#drawn.state;
    if (document.activeElement !== this.#field && this.#fieldsCaret !== caret) this.#putCaret(caret);
    return this.#fieldsCaret;
  }

  get #fieldsCaret() {
    return this.#before + this.#field.selectionEnd;
  }

  /** So that typing goes on in the text. On a touch screen that would raise the keyboard. */
  takeFocus() {
    if (matchMedia("(pointer: coarse)").matches || document.activeElement === this.#field) return;
    this.#putCaret(this.#drawn.state.caret);
    this.#field.focus({ preventScroll: true });
  }

  /** For another draft. */
  reset() {
    [this.#before, this.#after, this.#whole] = [0, 0, false];
  }

  draw(state, current, locked) {
    const [field, { text, caret, passages }] = [this.#field, state];
    this.#drawn = { state, current, locked };
    this.#whole &&= !locked;
    this.#choosePart(state);
    const part = text.slice(this.#before, text.length - this.#after);
    const changed = field.value !== part;
    const moved = changed || this.#fieldsCaret !== caret;
    const { scrollTop } = changed ? field : {};
    if (changed) field.value = part;
    if (moved) this.#putCaret(caret);
    if (field.readOnly !== locked) field.readOnly = locked;
    this.#backdrop.draw(part, this.#before, passages, current);
    this.#drawPartBar(state, part, locked);
    if (moved) this.#reveal(caret, scrollTop ?? field.scrollTop);
  }

  #putCaret(caret) {
    this.#field.setSelectionRange(caret - this.#before, caret - this.#before);
  }

  /** The part stays until the caret reaches its edge. */
  #choosePart({ text, caret }) {
    const [start, end] = [this.#before, text.length - this.#after];
    const selecting = this.#field.selectionStart !== this.#field.selectionEnd && this.#fieldsCaret === caret;
    const inside = (caret > start || !start) && (caret < end || !this.#after);
    if (this.#whole || text.length <= LONG) [this.#before, this.#after] = [0, 0];
    else if (end < start || end - start > LONG || !(inside || selecting)) {
      [this.#before, this.#after] = [cutNear(text, caret - REACH), text.length - cutNear(text, caret + REACH)];
    }
  }

  #drawPartBar({ text, caret }, part, locked) {
    const long = text.length > LONG;
    if (byId("part").hidden === long) byId("part").hidden = !long;
    if (!long) return;
    const percent = (at) => Math.round((100 * at) / text.length);
    const range = { from: percent(this.#before), to: percent(this.#before + part.length) };
    byId("part").disabled = locked;
    byId("part-range").textContent = say("A long text: {from}–{to}% is shown", range);
    byId("part-earlier").disabled = !this.#before;
    byId("part-later").disabled = !this.#after;
    byId("part-whole").textContent = this.#whole ? say("Show a part") : say("Show all");
    Object.assign(byId("part-place"), { max: text.length, value: caret });
  }

  #showWhole(whole) {
    const { state, current, locked } = this.#drawn;
    this.#whole = whole;
    this.draw(state, current, locked);
  }

  /** Keys that mean the whole text get it. */
  #pressed({ code, ctrlKey, metaKey, shiftKey, target }, onCaret) {
    if (!(ctrlKey || metaKey) || !(this.#before || this.#after) || !this.#field.offsetParent) return;
    const edge = { Home: 0, End: this.#drawn.state.text.length }[code];
    if (code === "KeyF") this.#showWhole(true);
    else if (target !== this.#field) return;
    else if (code === "KeyA" || (edge !== undefined && shiftKey)) this.#showWhole(true);
    else if (edge !== undefined) onCaret(edge);
  }

  #reveal(caret, scrollTop) {
    const [depth, { clientHeight }] = [this.#backdrop.depthOf(caret), this.#field];
    const margin = clientHeight / 4;
    this.#field.scrollTop = Math.min(Math.max(scrollTop, depth + margin - clientHeight), depth - margin);
    byId("backdrop").scrollTop = this.#field.scrollTop;
  }
}

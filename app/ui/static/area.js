// The text field. Behind it lies an unseen copy of the text, which carries the marks on the model's words.

import { editBetween, endOf } from "./passages.js";
import { make } from "./shared.js";

const LONG = 50_000; // characters: past this, a browser is slow to lay out a field's new value

/** The text's paragraphs, as {at, text, marks}. A mark is [start, end, class] within its paragraph. */
function paragraphsOf(text, passages, current) {
  const marked = passages.filter(({ take }) => take);
  let [at, next] = [0, 0];
  return text.split("\n").map((line) => {
    const paragraph = { at, text: line, marks: [] };
    while (next < marked.length && endOf(marked[next]) <= at) next++;
    for (let index = next; marked[index]?.at < at + line.length; index++) {
      const passage = marked[index];
      const [start, end] = [Math.max(0, passage.at - at), Math.min(line.length, endOf(passage) - at)];
      paragraph.marks.push([start, end, passage === current ? "current" : ""]);
    }
    at += line.length + 1;
    return paragraph;
  });
}

const alike = (a, b) => a.text === b.text && (!(a.marks.length || b.marks.length) || `${a.marks}` === `${b.marks}`);

function elementOf({ text, marks }) {
  const element = make("div");
  let at = 0;
  for (const [start, end, className] of marks) {
    element.append(text.slice(at, start), make("mark", { className }, text.slice(start, end)));
    at = end;
  }
  element.append(text.slice(at));
  return element;
}

export class Area {
  #field;
  #backdrop;
  #paragraphs = [];
  #changing = false;
  #drawnCaret = 0;

  constructor(field, backdrop, { onType, onCaret }) {
    [this.#field, this.#backdrop] = [field, backdrop];
    field.oninput = () => this.#changing || onType(field.value, field.selectionEnd);
    field.onblur = () => this.#changing || onCaret(field.selectionEnd);
    field.onscroll = () => (backdrop.scrollTop = field.scrollTop);
    document.addEventListener("selectionchange", () => onCaret(this.caret));
  }

  get caret() {
    const field = this.#field;
    // Chromium moves the caret of a field without focus by itself, a moment after a script has set it.
    const lost = field.selectionEnd !== this.#drawnCaret && document.activeElement !== field;
    if (lost) field.setSelectionRange(this.#drawnCaret, this.#drawnCaret);
    return field.selectionEnd;
  }

  draw({ text, caret, passages }, current, locked) {
    const field = this.#field;
    const changed = field.value !== text;
    if (changed) this.#show(text);
    const moved = changed || field.selectionEnd !== caret;
    this.#drawnCaret = caret;
    if (moved) field.setSelectionRange(caret, caret);
    if (field.readOnly !== locked) field.readOnly = locked;
    this.#mark(paragraphsOf(text, passages, current));
    if (moved) this.#reveal(caret);
    this.#backdrop.scrollTop = field.scrollTop;
  }

  #show(text) {
    const field = this.#field;
    const { scrollTop, value } = field;
    const { at, removed, inserted } = editBetween(value, text);
    if (text.length > LONG && removed + inserted < LONG / 10) {
      // As if typed, so that only that paragraph is laid out again.
      const focused = document.activeElement;
      [this.#changing, field.readOnly] = [true, false];
      field.focus({ preventScroll: true });
      field.setSelectionRange(at, at + removed);
      document.execCommand("insertText", false, text.slice(at, at + inserted));
      focused.focus({ preventScroll: true });
      this.#changing = false;
    }
    if (field.value !== text) field.value = text;
    field.scrollTop = scrollTop;
  }

  /** Only the paragraphs that have changed are replaced. */
  #mark(fresh) {
    const old = this.#paragraphs;
    const most = Math.min(old.length, fresh.length);
    let [head, tail] = [0, 0];
    while (head < most && alike(old[head], fresh[head])) fresh[head].element = old[head++].element;
    while (tail < most - head && alike(old.at(-1 - tail), fresh.at(-1 - tail))) {
      fresh.at(-1 - tail).element = old.at(-1 - tail++).element;
    }
    for (const { element } of old.slice(head, old.length - tail)) element.remove();
    const added = new DocumentFragment();
    for (const paragraph of fresh.slice(head, fresh.length - tail)) added.append((paragraph.element = elementOf(paragraph)));
    this.#backdrop.insertBefore(added, tail ? fresh.at(-tail).element : null);
    this.#paragraphs = fresh;
  }

  #reveal(caret) {
    const field = this.#field;
    const { at, text, element } = this.#paragraphs.findLast((paragraph) => paragraph.at <= caret);
    const y = element.offsetTop + (element.offsetHeight * (caret - at)) / (text.length || 1);
    const margin = field.clientHeight / 4;
    field.scrollTop = Math.min(Math.max(field.scrollTop, y + margin - field.clientHeight), y - margin);
  }
}

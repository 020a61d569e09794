// An unseen copy of the text field's text, which lies behind it and carries the marks on the model's words.

import { endOf, lengthOf } from "./passages.js";
import { make } from "./shared.js";

/** The text's paragraphs, as {at, text, marks}. A mark is [start, end, class] within its paragraph. */
function paragraphsOf(text, start, passages, current) {
  const marked = passages.filter(lengthOf);
  let [at, next] = [start, 0];
  return text.split("\n").map((line) => {
    const paragraph = { at, text: line, marks: [] };
    while (next < marked.length && endOf(marked[next]) <= at) next++;
    for (let index = next; marked[index]?.at < at + line.length; index++) {
      const passage = marked[index];
      const within = [Math.max(0, passage.at - at), Math.min(line.length, endOf(passage) - at)];
      paragraph.marks.push([...within, passage === current ? "current" : ""]);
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

export class Backdrop {
  #element;
  #paragraphs = [];

  constructor(element) {
    this.#element = element;
  }

  /** `text` begins at `start` in the draft. Only the paragraphs that have changed are replaced. */
  draw(text, start, passages, current) {
    const [old, fresh] = [this.#paragraphs, paragraphsOf(text, start, passages, current)];
    const most = Math.min(old.length, fresh.length);
    let [head, tail] = [0, 0];
    while (head < most && alike(old[head], fresh[head])) fresh[head].element = old[head++].element;
    while (tail < most - head && alike(old.at(-1 - tail), fresh.at(-1 - tail))) {
      fresh.at(-1 - tail).element = old.at(-1 - tail++).element;
    }
    for (const { element } of old.slice(head, old.length - tail)) element.remove();
    const added = new DocumentFragment();
    for (const paragraph of fresh.slice(head, fresh.length - tail)) added.append((paragraph.element = elementOf(paragraph)));
    this.#element.insertBefore(added, tail ? fresh.at(-tail).element : null);
    this.#paragraphs = fresh;
  }

  /** About how far down a place of the draft lies, in pixels. */
  depthOf(place) {
    const { at, text, element } = this.#paragraphs.findLast((paragraph) => paragraph.at <= place);
    return element.offsetTop + (element.offsetHeight * (place - at)) / (text.length || 1);
  }
}

// The one owner of a draft's content: its text, caret and passages, its takes and its settings.
//
// Undo and Redo move between states {text, caret, passages}, which never change once made. The takes
// and the settings stand outside that, so no step back loses them.

import { editBetween, edited, endOf, passageOf, placeAt, replaced, textOf, tokensOf } from "./passages.js";

const DEPTH = 200;
const CHARACTERS_HELD = 60_000_000; // by all steps together
const PAUSE_MS = 1000; // typing on after this long begins a new step
const SWEEP = 20; // so does a change of this many characters
const TOKENS_SAVED = 2000; // older takes are saved as text alone

export class History {
  state = { text: "", caret: 0, passages: [] };
  settings = {};
  #places = new Map(); // of lists of takes
  #past = []; // steps: {before, after}
  #future = [];
  #lastTyped = 0;
  #onChange;

  /** `onChange(toSave)` is called after every change. */
  constructor(onChange) {
    this.#onChange = onChange;
  }

  /** From a draft as `content` gives it. A passage that does not match the text becomes plain text. */
  begin({ text = "", caret, passages = [], places = {} }, settings) {
    text = text.replace(/\r\n?/g, "\n"); // as the text field would
    this.#places = new Map(Object.entries(places));
    const linked = passages.map((passage) => ({ ...passage, take: this.takesAt(passage.place)[passage.take] ?? null }));
    const sound = linked.filter((passage) => endOf(passage) <= text.length && text.slice(passage.at, endOf(passage)) === textOf(passage));
    this.state = { text, caret: Math.min(caret ?? Infinity, text.length), passages: sound };
    [this.settings, this.#past, this.#future, this.#lastTyped] = [settings, [], [], 0];
    this.#onChange(false);
  }

  /** A function that gives the draft to save. It keeps to this draft after another is begun. */
  get content() {
    const [{ text, caret, passages }, places, settings] = [this.state, this.#places, this.settings];
    return () => {
      let room = TOKENS_SAVED;
      const latestFirst = [...places.values()].flat().sort((a, b) => b.time - a.time);
      const bare = new Set(latestFirst.filter((take) => (room -= take.tokens.length) + take.tokens.length <= 0));
      const saved = (take) => (bare.has(take) ? { ...take, tokens: [] } : take);
      return {
        text,
        caret,
        settings,
        passages: passages.map((one) => ({ ...one, take: one.take && places.get(one.place).indexOf(one.take) })),
        places: Object.fromEntries([...places].map(([place, takes]) => [place, takes.map(saved)])),
      };
    };
  }

  set(values) {
    this.settings = { ...this.settings, ...values };
    this.#onChange(true);
  }

  // Takes

  takesAt(place) {
    return this.#places.get(place) ?? [];
  }

  addTake(place, take) {
    if (!this.takesAt(place).includes(take)) this.#places.set(place, [...this.takesAt(place), take]);
  }

  /** Forget a take. No state in the history may refer to it. */
  dropTake(place, take) {
    this.#places.set(place, this.takesAt(place).filter((other) => other !== take));
  }

  /** The passage without a take where Generate would write. */
  get gap() {
    const { text, caret, passages } = this.state;
    return passages.find(({ at, take }) => at === caret && !take) ?? passageOf(caret, placeAt(text, caret));
  }

  /** The takes that were written for the caret's place, unless one of them stands there. */
  get offered() {
    const { at, place } = this.gap;
    const stands = this.state.passages.some((passage) => passage.take && passage.at === at && passage.place === place);
    return stands ? [] : this.takesAt(place);
  }

  /** The passage that Retry and the arrows act on, or null. */
  get current() {
    const { caret, passages } = this.state;
    const touching = passages.filter((passage) => passage.at <= caret && caret <= endOf(passage));
    return touching.find(({ take }) => !take) ?? touching[0] ?? (this.offered.length ? this.gap : null);
  }

  /** The takes that could stand for a passage. What an edit has cut from its beginning has no others. */
  rivalsOf(passage) {
    return passage.from ? [passage.take] : this.takesAt(passage.place);
  }

  /** The same passage, made the first take of a place of its own if it has lost its beginning. */
  withPlace(passage) {
    if (!passage.from) return passage;
    const [place, text] = [placeAt(this.state.text, passage.at), textOf(passage)];
    const take = this.takesAt(place).find((known) => known.text === text) ?? { ...passage.take, text, tokens: tokensOf(passage) };
    this.addTake(place, take);
    return passageOf(passage.at, place, take);
  }

  // Steps

  get canUndo() {
    return this.#past.length > 0;
  }

  get canRedo() {
    return this.#future.length > 0;
  }

  moveCaret(caret) {
    if (caret === this.state.caret) return;
    [this.state, this.#lastTyped] = [{ ...this.state, caret }, 0];
    this.#onChange(false);
  }

  /** Replace `passage` with `take`, as one Undo step. With null, leave an empty mark there. */
  choose(passage, take) {
    const state = replaced(this.state, passage, take);
    if (take || passage.take) this.push(state, endOf(passage));
    else this.#go(state);
  }

  /** Go to `state` as a step of its own. Undo will put the caret at `caret`. */
  push(state, caret = this.state.caret) {
    const depth = Math.min(DEPTH, Math.ceil(CHARACTERS_HELD / state.text.length));
    this.#past = [...this.#past, { before: { ...this.state, caret }, after: state }].slice(-depth);
    this.#future = [];
    this.#go(state);
  }

  /** Go to `state` as part of the latest step. */
  amend(state) {
    this.#past.at(-1).after = state;
    this.#go(state);
  }

  /** As if the latest step had never been taken. */
  abandon() {
    this.#go(this.#past.pop().before);
  }

  type(text, caret) {
    if (text === this.state.text) return;
    const edit = editBetween(this.state.text, text, caret);
    const state = { text, caret, passages: edited(this.state.passages, edit) };
    const sweeping = Math.max(edit.removed, edit.inserted) > SWEEP;
    if (sweeping || Date.now() - this.#lastTyped > PAUSE_MS) this.push(state, edit.at + edit.removed);
    else this.amend(state);
    this.#lastTyped = sweeping ? 0 : Date.now();
  }

  undo() {
    this.#travel(this.#past, this.#future, "before");
  }

  redo() {
    this.#travel(this.#future, this.#past, "after");
  }

  #travel(from, to, side) {
    if (!from.length) return;
    to.push(from.pop());
    this.#go(to.at(-1)[side]);
  }

  #go(state) {
    [this.state, this.#lastTyped] = [state, 0];
    this.#onChange(true);
  }
}

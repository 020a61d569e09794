// The one owner of a draft's content: its text, caret and passages, its takes and its settings.
//
// Undo and Redo move between states {text, caret, passages, branches}, which never change once made.
// `branches` maps a take that is not in the text to its branch: see passages.js. The takes and the
// settings stand outside the states, so no step back loses them.

import { editBetween, edited, editOfSelection, endOf, lengthOf, passageOf, placeAt, replaced, textOf, tokensOf } from "./passages.js";

const DEPTH = 200;
const CHARACTERS_HELD = 60_000_000; // by all steps together
const PAUSE_MS = 1000; // typing on after this long begins a new step
const SWEEP = 20; // so does a change of this many characters
const TOKENS_SAVED = 2000; // older takes are saved as text alone

/** A draft of format 2 does not say where a branch ends, so it takes in only the model's words that follow directly. */
function withBranchEnds(passages) {
  const known = [];
  for (const passage of passages.toReversed()) {
    const joins = passage.take && known.at(-1)?.at === endOf(passage);
    known.push({ until: joins ? known.at(-1).until : endOf(passage), ...passage });
  }
  return known.reverse();
}

export class History {
  state = { text: "", caret: 0, passages: [], branches: new Map() };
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
  begin({ text = "", caret, passages = [], places = {}, branches = [] }, settings) {
    text = text.replace(/\r\n?/g, "\n"); // as the text field would
    this.#places = new Map(Object.entries(places));
    const aside = branches.map((branch) => ({ text: branch.text, passages: this.#linked(branch.passages, branch.text) }));
    this.state = {
      text,
      caret: Math.min(caret ?? Infinity, text.length),
      passages: this.#linked(passages, text),
      branches: new Map(aside.filter(({ passages }) => passages[0]?.take).map((branch) => [branch.passages[0].take, branch])),
    };
    [this.settings, this.#past, this.#future, this.#lastTyped] = [settings, [], [], 0];
    this.#onChange(false);
  }

  #linked(stored, text) {
    const linked = stored.map((passage) => ({ ...passage, take: this.takesAt(passage.place)[passage.take] ?? null }));
    return withBranchEnds(linked.filter((one) => endOf(one) <= text.length && text.slice(one.at, endOf(one)) === textOf(one)));
  }

  /** A function that gives the draft to save. It keeps to this draft after another is begun. */
  get content() {
    const [{ text, caret, passages, branches }, places, settings] = [this.state, this.#places, this.settings];
    return () => {
      let room = TOKENS_SAVED;
      const latestFirst = [...places.values()].flat().sort((a, b) => b.time - a.time);
      const bare = new Set(); // only the newest takes are saved with their tokens
      for (const take of latestFirst) {
        if (room <= 0) bare.add(take);
        room -= take.tokens.length;
      }
      const saved = (take) => (bare.has(take) ? { ...take, tokens: [] } : take);
      const numbered = (list) => list.map((one) => ({ ...one, take: one.take && places.get(one.place).indexOf(one.take) }));
      return {
        text,
        caret,
        settings,
        passages: numbered(passages),
        branches: [...branches.values()].map((branch) => ({ text: branch.text, passages: numbered(branch.passages) })),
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
    return stands && this.state.compared !== place ? [] : this.takesAt(place);
  }

  /** The passage that Retry and the arrows act on, or null. */
  get current() {
    const { caret, passages } = this.state;
    const touching = passages.filter((passage) => passage.at <= caret && caret <= endOf(passage));
    return touching.find(({ take }) => !take) ?? touching.find(lengthOf) ?? touching[0] ?? (this.offered.length ? this.gap : null);
  }

  /** The first part of the take that `passage` is a part of, or `passage` itself if that is gone. */
  headOf(passage) {
    if (!passage.from) return passage;
    return this.state.passages.findLast(({ take, from, at }) => take === passage.take && !from && at <= passage.at) ?? passage;
  }

  /** The takes that could stand for a passage. If the take's beginning was deleted, no other can replace it. */
  rivalsOf(passage) {
    return this.headOf(passage).from ? [passage.take] : this.takesAt(passage.place);
  }

  /** The text that choosing a take would bring. */
  versionOf(take) {
    return this.state.branches.get(take)?.text ?? take.text;
  }

  /** Lists an unedited copy before an edited take that is about to leave the text, so that both can be chosen. */
  keepOriginal(passage) {
    const { place, take } = passage;
    const takes = this.takesAt(place);
    if (!take || lengthOf(passage) === take.text.length || takes.some((other) => other !== take && other.text === take.text)) return;
    this.#places.set(place, takes.toSpliced(takes.indexOf(take), 0, { ...take }));
  }

  /** The same passage, made the first take of a place of its own if it has lost its beginning. */
  withPlace(passage) {
    if (!passage.from) return passage;
    const [place, text] = [placeAt(this.state.text, passage.at), textOf(passage)];
    const isSame = (known) => known.text === text && !this.state.branches.has(known);
    const take = this.takesAt(place).find(isSame) ?? { ...passage.take, text, tokens: tokensOf(passage), seed: null };
    this.addTake(place, take);
    return { ...passageOf(passage.at, place, take), until: passage.until };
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
    if (take && take === passage.take) return;
    this.keepOriginal(passage);
    const state = replaced(this.state, passage, take);
    if (take || passage.take) this.push(state, endOf(passage));
    else this.#go(state);
  }

  /** Mark the place whose takes are being compared. Undo then closes the cards, and leaves the text alone. */
  beginComparing(gap) {
    const state = { ...replaced(this.state, gap, null), compared: gap.place };
    if (this.state.compared === gap.place && this.canUndo) return this.amend(state);
    this.state = { ...this.state, hidesCards: true };
    this.push(state);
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

  /** `selection` is the part of the old text that was selected, as {from, to}, if that is known. */
  type(text, caret, selection = null) {
    const pasted = selection && editOfSelection(this.state.text, text, selection);
    if (text === this.state.text && !pasted) return;
    const edit = pasted ?? editBetween(this.state.text, text, caret);
    const state = { text, caret, passages: edited(this.state.passages, edit), branches: this.state.branches };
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

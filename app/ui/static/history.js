// The text's states, for Undo and Redo. A state is {text, tokens, last}, never changed once made;
// `last` is the state before the latest generation, for as long as Retry can safely replace that.

const DEPTH = 200;
const PAUSE_MS = 1000; // typing on after this long begins a new step
const SWEEP = 20; // so does a change of this many characters

export const plain = (text) => ({ text, tokens: [], last: null });

export class History {
  state = plain("");
  #past = [];
  #future = [];
  #lastTyped = 0;

  get canUndo() {
    return this.#past.length > 0;
  }

  get canRedo() {
    return this.#future.length > 0;
  }

  begin(state) {
    this.#past = [];
    this.#future = [];
    this.state = state;
  }

  /** Go to `state` as a step of its own. */
  push(state) {
    this.#past = [...this.#past.slice(1 - DEPTH), this.state];
    this.#future = [];
    this.#lastTyped = 0;
    this.state = state;
  }

  /** Go to `state` as part of the latest step. */
  amend(state) {
    this.state = state;
  }

  type(state) {
    const sweeping = Math.abs(state.text.length - this.state.text.length) > SWEEP;
    if (sweeping || Date.now() - this.#lastTyped > PAUSE_MS) this.push(state);
    else this.amend(state);
    this.#lastTyped = Date.now();
  }

  undo() {
    this.#travel(this.#past, this.#future);
  }

  redo() {
    this.#travel(this.#future, this.#past);
  }

  #travel(from, to) {
    if (!from.length) return;
    to.push(this.state);
    this.#lastTyped = 0;
    this.state = from.pop();
  }
}

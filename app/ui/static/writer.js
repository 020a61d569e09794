// Generate, Retry, Compare and taking another token. Each adds takes to a place, and changes nothing
// of the text but one passage's branch.

import { endOf, replaced, spell, tokensOf } from "./passages.js";
import { say } from "./shared.js";
import { Stoppable } from "./stoppable.js";
import { promptOf, stream, withSeedMoved } from "./streaming.js";

const ATTEMPTS = 4; // to find a take that differs

export class Writer extends Stoppable {
  progress = null; // of the latest stream
  #history;
  #onChange;

  /** `onChange` is called when it starts, moves on and ends. */
  constructor(history, onChange) {
    super();
    this.#history = history;
    this.#onChange = onChange;
  }

  generate() {
    return this.#alone(() => this.#write(this.#history.gap));
  }

  /** After a token that the writer picked, only the ending is new. */
  retry() {
    return this.#alone(async () => {
      const passage = this.#history.withPlace(this.#history.current);
      const tokens = tokensOf(passage);
      const kept = tokens.slice(0, tokens.findLastIndex(({ picked }) => picked) + 1);
      const earlier = this.#history.takesAt(passage.place);
      const known = new Set([spell(kept), ...earlier.map(({ text }) => text)]);
      const tried = [];
      for (let attempt = 0; attempt < ATTEMPTS; attempt++) {
        const firsts = attempt ? [...earlier, ...tried].map((take) => take.tokens[kept.length]?.id ?? -1) : [];
        const take = await this.#write(passage, { kept, seedMoved: earlier.length + attempt, not_first: firsts, known });
        if (!take || !known.has(take.text) || this.signal.aborted) return;
        tried.push(take);
      }
      this.progress.notices.push(say("The model finds nothing new to write here."));
    });
  }

  /** Go on from token number `index` of a passage with another, given as [id, text, p]. */
  pick(from, index, [id, text, p]) {
    return this.#alone(async () => {
      const tokens = tokensOf(from);
      const [passage, kept] = [this.#history.withPlace(from), tokens.slice(0, index)];
      if (text !== null) return this.#write(passage, { kept, picked: { id, text, p, others: tokens[index].others } });
      const ended = spell(kept) ? { text: spell(kept), tokens: kept, end: "eos", time: Date.now() } : null;
      if (ended) this.#history.addTake(passage.place, ended);
      this.#history.choose(passage, ended);
    });
  }

  compare() {
    return this.#alone(async () => {
      const history = this.#history;
      const { gap } = history;
      const options = { samples: history.settings.num_samples, seedMoved: history.takesAt(gap.place).length };
      try {
        for await (const { takes } of this.#stream(gap, options)) {
          if (!takes.some(({ text }) => text)) continue;
          for (const take of takes) history.addTake(gap.place, take);
          history.beginComparing(gap);
        }
      } finally {
        for (const take of this.progress?.takes ?? []) if (!take.text) history.dropTake(gap.place, take);
      }
    });
  }

  async #alone(work) {
    if (this.running) return;
    this.progress = null;
    const announced = () => {
      this.#onChange();
      return work();
    };
    await this.run(announced, this.#onChange);
    return this.progress?.notices;
  }

  async *#stream({ at }, { kept = [], picked = null, seedMoved = 0, samples = 1, not_first = [] }) {
    const { state, settings } = this.#history;
    const body = { ...promptOf(state, at, kept), settings: withSeedMoved(settings, seedMoved), samples, not_first };
    for await (this.progress of stream(body, kept, picked, this.signal)) {
      yield this.progress;
      this.#onChange();
    }
  }

  /** Streams one take into the text, as one step. If it turns out to be among `known`, it is taken back. */
  async #write(passage, { known = new Set(), ...options } = {}) {
    const history = this.#history;
    const [before, given] = [history.state, spell(options.kept ?? [])];
    let [take, shown] = [null, false];
    try {
      for await ({ takes: [take] } of this.#stream(passage, options)) {
        if (!take || take.text === given) continue;
        if (!shown) history.keepOriginal(passage);
        history.addTake(passage.place, take);
        if (shown) history.amend(replaced(before, passage, take));
        else history.push(replaced(before, passage, take), endOf(passage));
        shown = true;
      }
    } finally {
      if (shown && known.has(take.text)) {
        history.dropTake(passage.place, take);
        history.abandon();
      }
    }
    return take;
  }
}

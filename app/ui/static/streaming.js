// Continuations as they stream in. A row is {seed, text, tokens, loads, speed, end}.

import { labelOf, settings } from "./settings.js";
import { lines, request, say, tell } from "./shared.js";

/** `base` followed by a row's text. */
export function joined(base, row) {
  return { text: base.text + row.text, tokens: [...base.tokens, ...row.tokens], last: base };
}

function absorb(row, event, base, forced) {
  const place = row.tokens.length;
  if ("id" in event) {
    const { id, p, alternatives, text } = event;
    const at = base.text.length + row.text.length;
    row.tokens.push({ id, p, alternatives, ...forced[place], text, place, run: row, at });
  }
  row.text += event.text;
  row.end = event.end;
}

function requestBody(base, samples, forced, offset) {
  const seed = /^\s*-?\d+\s*$/.test(settings.seed) ? String(BigInt(settings.seed) + BigInt(offset)) : settings.seed;
  return JSON.stringify({ text: base.text, settings: { ...settings, seed }, samples, forced: forced.map((t) => t.id) });
}

const worded = ({ error, setting }) => [labelOf(setting), error].filter(Boolean).join(": ");

export class Writer {
  #controller = null;

  get running() {
    return this.#controller !== null;
  }

  stop() {
    this.#controller?.abort();
  }

  /** Streams `samples` continuations of `base`, calling `draw(rows, promptTokens)` as they grow. */
  async write(base, { samples = 1, forced = [], offset = 0 }, draw) {
    this.#controller = new AbortController();
    let rows = [];
    let promptTokens, began;
    const started = () => rows.some((row) => row.tokens.length);
    try {
      const body = requestBody(base, samples, forced, offset);
      const response = await request("write", { method: "POST", body, signal: this.#controller.signal });
      for await (const events of lines(response)) {
        for (const event of events) {
          if (event.error || event.notice) tell(event.notice ?? worded(event));
          else if (event.seeds) {
            rows = event.seeds.map((seed) => ({ seed, text: "", tokens: [], loads: event.loads }));
            [promptTokens, began] = [event.tokens, performance.now()];
          } else absorb(rows[event.row], event, base, forced);
        }
        const seconds = (performance.now() - began) / 1000;
        for (const row of rows.filter((row) => seconds > 0.05 && !(row.end && row.speed))) {
          row.speed = Math.round((row.tokens.length - forced.length) / seconds);
        }
        if (started()) draw(rows, promptTokens);
      }
    } catch (error) {
      const away = error instanceof TypeError;
      if (error.name !== "AbortError") tell(away ? say("The server does not answer. Your text is kept.") : error.message);
    }
    for (const row of rows) row.end ??= "cancelled";
    if (started()) draw(rows, promptTokens);
    this.#controller = null;
  }
}

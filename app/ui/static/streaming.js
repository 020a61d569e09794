// What is sent to the model, and its takes as they stream in.

import { spell, tokensBefore } from "./passages.js";
import { Fault, lines, noAnswer, request, server } from "./server.js";

const CHARACTERS_PER_TOKEN = 12; // more than any ordinary text has
const LONGEST_PART = 250_000;
const LONGEST_LEAD = 1000; // tokens

/** The end of the text before `at`, well past what the model sees. Its start moves in large steps, so that the KV cache stays valid. */
export function endBefore(text, at) {
  const part = Math.min(LONGEST_PART, CHARACTERS_PER_TOKEN * (server.context ?? LONGEST_PART));
  const start = Math.max(0, (Math.floor(at / part) - 1) * part);
  return { text: text.slice(start, at).toWellFormed(), whole: !start };
}

/** The text before `at` and then the tokens `kept`, with the model's own last words as tokens. */
export function promptOf({ text, passages }, at, kept) {
  const earlier = tokensBefore(passages, at, LONGEST_LEAD);
  const tokens = [...earlier, ...kept];
  const first = Math.max(tokens.length - LONGEST_LEAD, tokens.findLastIndex(({ id }) => id < 0) + 1);
  const before = text.slice(0, at - spell(earlier).length) + spell(tokens.slice(0, first));
  return { text: endBefore(before, before.length).text, lead: tokens.slice(first).map(({ id, text }) => [id, text]) };
}

export function withSeedMoved(settings, by) {
  const fixed = /^\s*-?\d+\s*$/.test(settings.seed);
  return fixed ? { ...settings, seed: String(BigInt(settings.seed) + BigInt(by)) } : settings;
}

/**
 * Yields {takes, notices, promptTokens} whenever the takes have grown. Each begins with the tokens
 * `kept` and then `picked`, if there is one. However this ends, every take has an `end`.
 */
export async function* stream(body, kept, picked, signal) {
  const progress = { takes: [], notices: [], promptTokens: 0 };
  let began, given, fault;

  function begin({ seeds, tokens, picked: text }) {
    const first = picked ? [...kept, { ...picked, text, picked: true }] : kept;
    const isRepeatable = !first.length && !body.not_first.length; // by Generate with that seed
    progress.takes = seeds.map((seed) => ({ text: spell(first), tokens: [...first], seed: isRepeatable ? seed : null, time: Date.now() }));
    [progress.promptTokens, given, began] = [tokens - first.length, first.length, performance.now()];
  }

  function grow(take, { text, token, end }) {
    const seconds = (performance.now() - began) / 1000;
    take.text += text;
    if (token) take.tokens.push(token);
    if (token && seconds > 0.05) take.speed = Math.round((take.tokens.length - given) / seconds);
    take.end = end;
  }

  try {
    const pick = picked && [picked.id, picked.text];
    const response = await request("write", { method: "POST", body: JSON.stringify({ ...body, pick }), signal });
    for await (const events of lines(response)) {
      for (const event of events) {
        if (event.error) fault = new Fault(event.error.message, event.error);
        else if (event.notice) progress.notices.push(event.notice);
        else if (event.seeds) begin(event);
        else grow(progress.takes[event.row], event);
      }
      yield progress;
    }
  } catch (error) {
    if (!signal.aborted) fault = error instanceof Fault ? error : noAnswer();
  }
  // A server that shuts down cancels what it was writing, but the writer did not stop it.
  for (const take of progress.takes) {
    if (!take.end || take.end === "cancelled") take.end = signal.aborted ? "cancelled" : "interrupted";
  }
  yield progress;
  if (fault) throw fault;
}

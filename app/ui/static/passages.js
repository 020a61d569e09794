// Which parts of a text are the model's. These are pure functions.
//
// A token is {id, text, p, others, picked}; `others` are [id, text, p], with null for the end's text.
// A take is one continuation: {text, tokens, seed, end, speed, time}.
// A place is where takes begin. It is named by the text before it, so it is found again after an Undo.
// A passage is {at, place, take, from, to}: at `at`, the text holds take.text.slice(from, to).
// One with no take marks a place where none is in the text.
//
// A passage never holds the writer's own words: typing in one splits it. So whatever replaces a
// passage cannot lose them.

const NAMING = 200; // characters

export const placeAt = (text, at) => text.slice(Math.max(0, at - NAMING), at).toWellFormed();

export const lengthOf = ({ from, to }) => to - from;

export const endOf = (passage) => passage.at + lengthOf(passage);

export const textOf = ({ take, from, to }) => take?.text.slice(from, to) ?? "";

export const passageOf = (at, place, take = null) => ({ at, place, take, from: 0, to: take?.text.length ?? 0 });

const splitsPair = (text, at) => (text.charCodeAt(at) & 0xfc00) === 0xdc00;

/** The greatest length up to `most` for which `agree(from, to)` holds all the way. */
function sharedLength(most, agree) {
  let length = 0;
  for (const stride of [16384, 128, 1]) while (length + stride <= most && agree(length, length + stride)) length += stride;
  return length;
}

/** The one edit that makes `after` of `before`, as {at, removed, inserted}. It ends at `caret`, or later. */
export function editBetween(before, after, caret) {
  const most = Math.min(before.length, after.length);
  const fromEnd = (text, from, to) => text.slice(text.length - to, text.length - from);
  let tail = sharedLength(Math.min(most, after.length - caret), (...span) => fromEnd(before, ...span) === fromEnd(after, ...span));
  if (tail && splitsPair(after, after.length - tail)) tail--;
  let head = sharedLength(most - tail, (...span) => before.slice(...span) === after.slice(...span));
  if (head && splitsPair(before, head)) head--;
  return { at: head, removed: before.length - head - tail, inserted: after.length - head - tail };
}

/** What an edit leaves of the passages. */
export function edited(passages, { at, removed, inserted }) {
  const [end, shift] = [at + removed, inserted - removed];
  return passages.flatMap((passage) => {
    if (endOf(passage) <= at) return [passage];
    if (passage.at >= end && endOf(passage) > end) return [{ ...passage, at: passage.at + shift }];
    const parts = [];
    if (passage.at < at) parts.push({ ...passage, to: passage.from + at - passage.at });
    if (passage.at === at && !passage.from) parts.push(passageOf(at, passage.place));
    if (endOf(passage) > end) parts.push({ ...passage, at: end + shift, from: passage.from + end - passage.at });
    return parts;
  });
}

/** The state with `take` in the stead of the passage `old`, and the caret after it. */
export function replaced(state, old, take) {
  const [{ at }, fresh] = [old, passageOf(old.at, old.place, take)];
  const others = edited(state.passages, { at, removed: lengthOf(old), inserted: lengthOf(fresh) });
  const kept = others.filter((passage) => passage.take || passage.at !== at);
  const next = kept.findIndex((passage) => endOf(passage) > at);
  return {
    text: state.text.slice(0, at) + textOf(fresh) + state.text.slice(endOf(old)),
    passages: kept.toSpliced(next < 0 ? kept.length : next, 0, fresh),
    caret: endOf(fresh),
  };
}

/** Tokens that spell the passage. A part that is no whole token has the id -1. */
export function tokensOf({ take, from, to }) {
  const found = [];
  let [at, spelled] = [0, from];
  const fillUpTo = (end) => end > spelled && found.push({ id: -1, text: take.text.slice(spelled, end) });
  for (const token of take?.tokens ?? []) {
    const end = at + token.text.length;
    if (end > to || !take.text.startsWith(token.text, at)) break;
    // A token with no text yet belongs to the text after it.
    if (at >= from && (at < to || to === take.text.length)) {
      fillUpTo(at);
      found.push(token);
      spelled = end;
    }
    at = end;
  }
  fillUpTo(to);
  return found;
}

/** The model's tokens that run up to `at` without a gap, the last `most` of them. */
export function tokensBefore(passages, at, most) {
  let tokens = [];
  for (const passage of edited(passages, { at, removed: 0, inserted: 0 }).reverse()) {
    if (endOf(passage) > at) continue;
    if (endOf(passage) < at || tokens.length > most) break;
    tokens = [...tokensOf(passage), ...tokens];
    at = passage.at;
  }
  return tokens.slice(-most);
}

export const spell = (tokens) => tokens.map((token) => token.text).join("");

// Which parts of a text are the model's. These are pure functions.
//
// A token is {id, text, p, others, picked}; `others` are [id, text, p], with null for the end's text.
// A take is one continuation: {text, tokens, seed, end, speed, time}.
// A place is where takes begin. It is named by the text before it, so it is found again after an Undo.
// A passage is {at, place, take, from, to, until}: at `at`, the text holds take.text.slice(from, to).
// One with no take marks a place where none is in the text. A passage never holds the writer's own
// words: typing in one splits it, and the first part is called its head.
//
// A passage's branch is the text from `at` to `until`: the take, the edits in it, and all that was
// written after it since. That text depends on the take, so it leaves and comes back with it. Text
// that followed the place before the take came is outside the branch, and stays.

const NAMING = 200; // characters

export const placeAt = (text, at) => text.slice(Math.max(0, at - NAMING), at).toWellFormed();

export const lengthOf = ({ from, to }) => to - from;

export const endOf = (passage) => passage.at + lengthOf(passage);

export const textOf = ({ take, from, to }) => take?.text.slice(from, to) ?? "";

export function passageOf(at, place, take = null) {
  const to = take?.text.length ?? 0;
  return { at, place, take, from: 0, to, until: at + to };
}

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

/** The same, if the field's selection `from`..`to` was replaced. Letters that happen to be equal count as new. */
export function editOfSelection(before, after, { from, to }) {
  const inserted = after.length - before.length + to - from;
  const fits = to > from && inserted >= 0 && after.startsWith(before.slice(0, from)) && after.endsWith(before.slice(to));
  return fits ? { at: from, removed: to - from, inserted } : null;
}

/** What an edit leaves of the passages. What is inserted at the end of a branch belongs to it. */
export function edited(passages, { at, removed, inserted }) {
  const [end, shift] = [at + removed, inserted - removed];
  const moved = (until) => (until < at || (until === at && removed) ? until : Math.max(until, end) + shift);
  const parts = passages.flatMap((old) => {
    const passage = old.take && old.until >= at ? { ...old, until: moved(old.until) } : old;
    if (endOf(passage) <= at) return [passage];
    if (passage.at >= end && endOf(passage) > end) return [{ ...passage, at: passage.at + shift, until: passage.take ? passage.until : passage.at + shift }];
    const left = [];
    if (passage.at < at || (passage.at === at && !passage.from)) left.push({ ...passage, to: passage.from + at - passage.at });
    if (endOf(passage) > end) left.push({ ...passage, at: end + shift, from: passage.from + end - passage.at });
    return left;
  });
  // A head that has lost its words still stands for its take, as long as a later part of that is left.
  const isGone = (one) => one.take && !lengthOf(one) && !parts.some(({ take, from, at }) => take === one.take && from && at >= one.at);
  return parts.map((one) => (isGone(one) ? passageOf(one.at, one.place) : one));
}

const shifted = (passages, by) => passages.map((one) => ({ ...one, at: one.at + by, until: one.until + by }));

/** The text of a passage's branch, and the passages in it, counted from its start. */
function branchOf({ text, passages }, head) {
  const { at, until } = head;
  const later = passages.filter((one) => one.at >= endOf(head) && endOf(one) <= until && (one.take ? one.at > at || one.from : one.at > at));
  const within = [head, ...later].map((one) => ({ ...one, until: Math.min(one.until, until) }));
  return { text: text.slice(at, until), passages: shifted(within, -at) };
}

/** Whether a take that ends in `last` would run into the word that begins with `next`. */
const runsInto = (last, next) => /[^\s«“(-]/.test(last) && /[\p{Script=Latin}\p{Script=Cyrillic}\p{Script=Greek}\d«“(]/u.test(next);

/**
 * The state with `take` in place of the passage `old`. The branch of `old` is put aside with its
 * take, and that of `take` comes back if it has one.
 */
export function replaced(state, old, take) {
  const [{ at, until }, branches] = [old, new Map(state.branches)];
  if (old.take) {
    const left = branchOf(state, old);
    if (lengthOf(old) < old.take.text.length || left.text.trimEnd() !== old.take.text.trimEnd()) branches.set(old.take, left);
  }
  const fresh = passageOf(0, old.place, take);
  const text = textOf(fresh) + (runsInto(textOf(fresh).slice(-1), state.text.charAt(until)) ? " " : "");
  const branch = branches.get(take) ?? { text, passages: [{ ...fresh, until: text.length }] };
  branches.delete(take);

  const isHere = (one) => one.at === at && !lengthOf(one) && one.place === old.place;
  const outside = edited(state.passages, { at, removed: until - at, inserted: branch.text.length }).filter((one) => !isHere(one) && (one.take || one.at !== at));
  const next = outside.findIndex((passage) => endOf(passage) > at);
  const own = shifted(branch.passages, at);
  return {
    text: state.text.slice(0, at) + branch.text + state.text.slice(until),
    passages: outside.toSpliced(next < 0 ? outside.length : next, 0, ...own),
    branches,
    caret: endOf(own.findLast((one) => one.take === take && one.place === old.place)),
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

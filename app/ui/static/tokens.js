// The token view. A token is {at, text, id, p, alternatives, run, place}: `at` is its offset in the text,
// `run` the generation that it came from, and `place` its number there.

import { byId, make, say } from "./shared.js";

const SHOWN = 1500;
const level = (p) => (p >= 0.5 ? 0 : p >= 0.1 ? 1 : p >= 0.01 ? 2 : 3);
const percent = (p) => (p < 0.001 ? "<0.1%" : `${(100 * p).toFixed(p < 0.1 ? 1 : 0)}%`);
const visible = (text) => text.replaceAll("\n", "↵").replace(/^ +$/, "␣").replaceAll("\ufffd", "…") || "…";
let onBranch;

export const whenBranched = (handler) => (onBranch = handler);

/** The tokens that an edit from `before` to `after` leaves whole. */
export function surviving(tokens, before, after) {
  const most = Math.min(before.length, after.length);
  let head = 0;
  let tail = 0;
  while (head < most && before[head] === after[head]) head++;
  while (tail < most - head && before.at(-1 - tail) === after.at(-1 - tail)) tail++;
  return tokens.flatMap((token) => {
    if (token.at + token.text.length <= head) return [token];
    return token.at >= before.length - tail ? [{ ...token, at: token.at + after.length - before.length }] : [];
  });
}

function showAlternatives(token, span) {
  document.querySelector("#tokens .picked")?.classList.remove("picked");
  span.classList.add("picked");
  const listed = token.alternatives.some((alternative) => alternative.id === token.id);
  const alternatives = listed ? token.alternatives : [...token.alternatives, token];
  const spaced = ({ text }) => (alternatives.some((other) => ` ${other.text}` === text) ? `␣${text.slice(1)}` : text);
  const buttons = alternatives.map((alternative) =>
    make(
      "button",
      { className: alternative.id === token.id ? "small current" : "small", onclick: () => onBranch(token, alternative) },
      make("b", {}, visible(spaced(alternative))),
      ` ${percent(alternative.p)}`,
    ),
  );
  byId("alternatives").replaceChildren(make("span", { className: "quiet" }, say("Continue from here with:")), ...buttons);
  byId("alternatives").hidden = false;
  byId("token-hint").hidden = true;
  byId("alternatives").scrollIntoView({ block: "nearest" });
}

function spanOf(token) {
  const span = make("span", { className: `token p${level(token.p)}`, title: percent(token.p) }, token.text);
  span.classList.toggle("break", token.text.startsWith("\n"));
  span.onclick = () => showAlternatives(token, span);
  return span;
}

/** Text before `cut` has slid out of the model's context, and is dimmed. */
export function drawTokens({ text, tokens }, cut) {
  const shown = tokens.filter((token) => token.text && token.alternatives).slice(-SHOWN);
  const parts = [];
  let at = Math.max(0, Math.min(shown[0]?.at ?? cut, cut || Infinity) - 2000);
  if (at) parts.push("…");
  const plain = (end) => {
    const edge = Math.min(Math.max(cut, at), end);
    parts.push(make("span", { className: "slid" }, text.slice(at, edge)), text.slice(edge, end));
  };
  for (const token of shown) {
    plain(token.at);
    parts.push(spanOf(token));
    parts.at(-1).classList.toggle("slid", token.at < cut);
    at = token.at + token.text.length;
  }
  plain(text.length);
  byId("token-view").hidden = !shown.length && !cut;
  byId("tokens").replaceChildren(...(byId("token-view").hidden ? [] : parts));
  byId("tokens").scrollTop = byId("tokens").scrollHeight;
  byId("alternatives").hidden = true;
  byId("token-hint").hidden = false;
}

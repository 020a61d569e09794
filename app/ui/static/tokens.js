// The token view: the model's tokens around the caret, and what else it considered at each.

import { endOf, tokensOf } from "./passages.js";
import { button, byId, language, make, say } from "./shared.js";

const [BEFORE, AFTER, FARTHEST] = [4000, 1500, 20_000]; // characters around the caret
const level = (p) => (p >= 0.5 ? 0 : p >= 0.1 ? 1 : p >= 0.01 ? 2 : 3);
const inPercent = (p, digits) => p.toLocaleString(language(), { style: "percent", minimumFractionDigits: digits });
const percent = (p) => (p < 0.001 ? `<${inPercent(0.001, 1)}` : inPercent(p, p < 0.1 ? 1 : 0));
const visible = (text) => text.replaceAll("\n", "↵").replace(/^ +$/, "␣").replaceAll("\ufffd", "…") || "…";

export class TokenView {
  #onPick;
  #spans = [];

  /** `onPick(passage, index, alternative)` */
  constructor(onPick) {
    this.#onPick = onPick;
    byId("tokens").onkeydown = (event) => this.#pressed(event);
  }

  /** Until the next `draw`, since what it shows may no longer be so. */
  freeze() {
    byId("token-view").inert = true;
    this.#offer([]);
  }

  /** Text before `cut` has slid out of the model's context, and is dimmed. */
  draw({ text, caret, passages }, cut) {
    const start = Math.max(0, caret - FARTHEST, Math.min(caret - BEFORE, cut ? cut - 300 : Infinity));
    const end = Math.min(text.length, caret + AFTER);
    const parts = start ? ["…"] : [];
    let [drawn, atCaret] = [start, null];
    const plain = (until) => {
      const edge = Math.min(Math.max(cut, drawn), until);
      if (edge > drawn) parts.push(make("span", { className: "slid" }, text.slice(drawn, edge)));
      if (until > edge) parts.push(text.slice(edge, until));
    };
    this.#spans = [];
    for (const passage of passages.filter((one) => endOf(one) > start && one.at < end)) {
      let at = passage.at;
      tokensOf(passage).forEach((token, index) => {
        if (token.text && token.others && at >= start) {
          plain(at);
          parts.push(this.#spanOf(passage, index, token, at < cut));
          drawn = at + token.text.length;
          if (at < caret) atCaret = parts.at(-1);
        }
        at += token.text.length;
      });
    }
    plain(end);
    const [view, box] = [byId("token-view"), byId("tokens")];
    Object.assign(view, { hidden: !this.#spans.length && !cut, inert: false });
    box.replaceChildren(...(view.hidden ? [] : parts));
    box.scrollTop = atCaret ? atCaret.offsetTop - box.clientHeight / 2 : cut ? box.scrollHeight : 0;
    this.#offer([]);
  }

  #spanOf(passage, index, token, slid) {
    const span = make("span", { className: `token p${level(token.p)}`, title: percent(token.p) }, token.text);
    span.classList.toggle("break", token.text.startsWith("\n"));
    span.classList.toggle("slid", slid);
    span.onclick = () => {
      document.querySelector("#tokens .picked")?.classList.remove("picked");
      span.classList.add("picked");
      this.#offer(this.#buttonsOf(token, (other) => this.#onPick(passage, index, other)));
    };
    this.#spans.push(span);
    return span;
  }

  #buttonsOf(token, pick) {
    const listed = token.others.some(([id]) => id === token.id);
    const others = listed ? token.others : [...token.others, [token.id, token.text, token.p]];
    const spaced = (text) => (others.some(([, other]) => ` ${other}` === text) ? `␣${text.slice(1)}` : text);
    return others.map(([id, text, p]) => {
      const label = text === null ? make("i", {}, say("the end")) : make("b", {}, visible(spaced(text)));
      const element = button(label, () => pick([id, text, p]), id === token.id ? "small current" : "small");
      element.append(` ${percent(p)}`);
      return element;
    });
  }

  #offer(buttons) {
    const [list, none] = [byId("alternatives"), !buttons.length];
    if (none && list.hidden) return;
    list.replaceChildren(make("span", { className: "quiet" }, say("Continue from here with:")), ...buttons);
    [list.hidden, byId("token-hint").hidden] = [none, !none];
    if (!none) list.scrollIntoView({ block: "nearest" });
  }

  #pressed(event) {
    const [at, last] = [this.#spans.findIndex((span) => span.classList.contains("picked")), this.#spans.length - 1];
    const next = { ArrowLeft: at < 0 ? last : at - 1, ArrowRight: at + 1, Home: 0, End: last }[event.key];
    if (event.key === "Enter") byId("alternatives").querySelector("button")?.focus();
    else if (next === undefined) return;
    event.preventDefault();
    this.#spans[next]?.click();
    this.#spans[next]?.scrollIntoView({ block: "nearest" });
  }
}

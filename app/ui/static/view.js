// Drawing the editor from the history. Nothing here changes the text.

import { drawPrompt } from "./prompt_view.js";
import { post, server } from "./server.js";
import { button, byId, make, say } from "./shared.js";
import { endBefore, promptOf } from "./streaming.js";

const SETTLING_MS = 200; // the tokens and the count are drawn once nothing has changed for so long
const BRANCH_SHOWN = 80; // characters after a take, on its card
const ENDINGS = {
  eos: "The model ended the text",
  stop: "Reached a stop string",
  length: "Reached the length",
  cancelled: "Stopped",
  interrupted: "Interrupted",
};

function outcome(take, separator = " · ") {
  const parts = [take.end && say(ENDINGS[take.end]), take.speed && say("{speed} tokens/s", take)];
  return [...parts, take.seed && say("seed {seed}", take)].filter(Boolean).join(separator);
}

function assign(id, property, value) {
  if (byId(id)[property] !== value) byId(id)[property] = value;
}

export class View {
  listing = false; // whether the cards show the current passage's takes, rather than those at the caret
  #history;
  #writer;
  #area;
  #tokens;
  #onKeep;
  #cards = new Map(); // by take
  #settled = null; // what the tokens and the count were last asked to show
  #timer;

  /** `onKeep(passage, take)` */
  constructor(history, writer, area, tokens, onKeep) {
    [this.#history, this.#writer, this.#area, this.#tokens, this.#onKeep] = [history, writer, area, tokens, onKeep];
  }

  draw() {
    const { state, current } = this.#history;
    const { running, progress } = this.#writer;
    this.#drawButtons(current, running);
    this.#drawOutcome(current, running, progress);
    this.#drawCards(current, running);
    const total = progress?.promptTokens + progress?.takes[0]?.tokens.length;
    if (running && total <= server.context) this.#drawUsage({ used: total, slid: 0 });
    this.#settleSoon();
    this.#area.draw(state, current, running); // last, since it lays the page out
  }

  #drawButtons(current, running) {
    const { state, canUndo, canRedo } = this.#history;
    const takes = current ? this.#history.rivalsOf(current) : [];
    const number = takes.indexOf(current?.take) + 1;
    const possible = {
      generate: true,
      compare: true,
      retry: current,
      undo: canUndo,
      redo: canRedo,
      earlier: takes.length > 1 || !number,
      later: takes.length > 1 || !number,
      takes: number,
    };
    for (const [id, value] of Object.entries(possible)) assign(id, "disabled", running || !value);
    assign("stop", "disabled", !running);
    assign("draft-bar", "disabled", running);
    assign("stepper", "hidden", takes.length < (number ? 2 : 1));
    assign("takes", "textContent", `${number || "–"} / ${takes.length}`);
    assign("takes", "ariaPressed", String(this.listing));
    assign("examples", "hidden", Boolean(state.text) || running);
    assign("in-the-middle", "hidden", !/\S/.test(state.text.slice(state.caret)));
  }

  #drawOutcome(current, running, progress) {
    const [latest, ...others] = progress?.takes ?? [];
    const addedNothing = latest && !latest.text && !others.length;
    const take = addedNothing ? latest : current?.take;
    const waiting = running && !latest?.tokens.length;
    assign("outcome", "textContent", waiting ? say("Waiting for the model…") : take ? outcome(take) : "");
  }

  #drawCards(current, running) {
    const listing = this.listing && current;
    const passage = listing ? this.#history.headOf(current) : this.#history.gap;
    const offered = this.#history.state.hidesCards ? [] : this.#history.offered;
    const takes = listing ? this.#history.rivalsOf(current) : offered;
    const before = this.#history.state.text.slice(Math.max(0, passage.at - 41), passage.at);
    const lead = before.length > 40 ? `…${before.replace(/^\S*\s/, "")}` : before;
    const fresh = takes.find((take) => !this.#cards.has(take));
    if (fresh || takes.length !== this.#cards.size) {
      this.#cards = new Map(takes.map((take) => [take, this.#cards.get(take) ?? this.#card()]));
      byId("cards").replaceChildren(...this.#cards.values());
    }
    for (const [take, card] of this.#cards) {
      card.querySelector("button").onclick = () => this.#onKeep(passage, take);
      card.classList.toggle("current", take === passage.take);
      card.querySelector(".quiet").textContent = outcome(take, "\n");
      const version = take === passage.take ? this.#history.state.text.slice(passage.at, passage.until) : this.#history.versionOf(take);
      const most = take.text.length + BRANCH_SHOWN;
      const text = version.length > most ? `${version.slice(0, most).toWellFormed()}…` : version;
      if (card.firstChild.textContent === lead + text) continue;
      card.firstChild.replaceChildren(make("span", { className: "slid" }, lead), text);
    }
    if (fresh && (running || listing)) this.#cards.get(fresh).scrollIntoView({ block: "nearest" });
  }

  #card() {
    const footer = make("div", { className: "bar" }, make("span", { className: "quiet spacer" }), button(say("Keep"), null, "small main"));
    return make("div", { className: "card" }, make("p", { className: "prose" }), footer);
  }

  #settleSoon() {
    const { state, settings } = this.#history;
    const { memory, authors_note, world_info } = settings;
    const wanted = [state, memory, authors_note, world_info, byId("prompt-view").open, server.loads, server.context, this.#writer.running];
    if (wanted.every((value, index) => value === this.#settled?.[index])) return;
    this.#settled = wanted;
    this.#tokens.freeze();
    clearTimeout(this.#timer);
    if (!this.#writer.running) this.#timer = setTimeout(() => this.#settle(state, { memory, authors_note, world_info }, wanted), SETTLING_MS);
  }

  async #settle(state, settings, wanted) {
    const asked = { ...promptOf(state, state.caret, []), settings, with_parts: byId("prompt-view").open };
    const usage = await post("usage", asked).catch((error) => (error.setting ? { error: error.message } : null));
    if (wanted !== this.#settled) return;
    drawPrompt(usage);
    this.#drawUsage(usage?.error ? null : usage, endBefore(state.text, state.caret).whole);
    this.#tokens.draw(state, usage?.slid ? state.caret - usage.seen : 0);
  }

  #drawUsage(usage, whole = true) {
    const { context } = server;
    const known = usage && context;
    const parts = known ? [say("{used} of {context} tokens", { ...usage, context })] : [];
    if (known && usage.slid) parts.push(whole ? say("{slid} slid out", usage) : say("the rest has slid out"));
    assign("usage", "textContent", parts.join(" · "));
    assign("meter", "value", known ? usage.used / context : 0);
  }
}

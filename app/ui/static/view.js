// Drawing the editor. Nothing here changes the text.

import { settings } from "./settings.js";
import { byId, make, post, say } from "./shared.js";
import { server } from "./status.js";
import { drawTokens } from "./tokens.js";

const ENDINGS = {
  eos: "The model ended the text",
  stop: "Reached a stop string",
  length: "Reached the length",
  cancelled: "Stopped",
};

function outcome(row) {
  const parts = [say("seed {seed}", row)];
  if (row.speed) parts.unshift(say("{speed} tokens/s", row));
  if (row.end) parts.unshift(say(ENDINGS[row.end]));
  return parts;
}

export class View {
  #history;
  #writer;
  #measuring;

  constructor(history, writer) {
    this.#history = history;
    this.#writer = writer;
  }

  draw() {
    const { state } = this.#history;
    const area = byId("text");
    if (area.value !== state.text) {
      area.value = state.text;
      area.scrollTop = area.scrollHeight;
    }
    if (this.#writer.running) return;
    this.drawButtons();
    drawTokens(state, 0);
    clearTimeout(this.#measuring);
    this.#measuring = setTimeout(() => this.measure(), 150);
  }

  drawButtons() {
    const { state, canUndo, canRedo } = this.#history;
    const { running } = this.#writer;
    const possible = { retry: state.last, undo: canUndo, redo: canRedo };
    for (const [id, value] of Object.entries(possible)) byId(id).disabled = running || !value;
    for (const id of ["generate", "compare", "new", "open", "delete", "draft-list", "draft-name"]) {
      byId(id).disabled = running;
    }
    byId("stop").disabled = !running;
    byId("text").readOnly = running;
    byId("examples").hidden = Boolean(state.text) || running;
  }

  drawUsage(tokens, slid) {
    const parts = [say("{used} of {context} tokens", { used: tokens - slid, context: server.context ?? "…" })];
    if (slid) parts.push(say("{slid} slid out", { slid }));
    byId("usage").textContent = parts.join(" · ");
    byId("meter").value = server.context ? (tokens - slid) / server.context : 0;
  }

  async measure() {
    const { state } = this.#history;
    const usage = await post("usage", { text: state.text, settings }).catch(() => null);
    if (!usage || state !== this.#history.state || this.#writer.running) return;
    this.drawUsage(usage.tokens, usage.slid);
    if (usage.cut) drawTokens(state, usage.cut);
  }

  /** Of a row, or none. */
  drawOutcome(row) {
    byId("outcome").textContent = row ? outcome(row).join(" · ") : "";
  }

  drawWaiting() {
    byId("outcome").textContent = say("Waiting for the model…");
  }

  clearCards() {
    byId("cards").replaceChildren();
  }

  drawCards(base, rows, keep) {
    const lead = base.text.length > 40 ? `…${base.text.slice(-40).replace(/^\S*\s/, "")}` : base.text;
    rows.forEach((row, index) => {
      if (!byId("cards").children[index]) {
        const button = make("button", { className: "small main", onclick: () => keep(row) }, say("Keep"));
        const footer = make("div", { className: "bar" }, make("span", { className: "quiet spacer" }), button);
        byId("cards").append(make("div", { className: "card" }, make("p", { className: "prose" }), footer));
      }
      const card = byId("cards").children[index];
      card.firstChild.replaceChildren(make("span", { className: "slid" }, lead), row.text);
      card.querySelector(".quiet").textContent = outcome(row).join("\n");
    });
  }
}

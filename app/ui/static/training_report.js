// A run's verdict, its report, and the facts that tell it from other runs.

import { factsOf, language, make, notesOf, say } from "./shared.js";

const prose = (...parts) => make("p", { className: "prose" }, ...parts);
const caption = (text) => make("p", { className: "quiet" }, text);
const continued = (prompt, text, reply) => prose(make("b", {}, prompt), reply ? "\n" : "", text);

export function verdict(report) {
  if (!report) return [];
  const advice = report.advice.map((text) => make("p", {}, text));
  return [make("div", { className: `card verdict ${report.verdict}` }, make("b", {}, report.headline), ...advice)];
}

function pair({ prompt, before, after, reply }) {
  const side = (title, text) => make("div", {}, caption(title), continued(prompt, text, reply));
  const sides = [...(before === null ? [] : [side(say("Before"), before)]), side(say("After"), after)];
  return make("div", { className: "card pair" }, ...sides);
}

export function findings(report) {
  if (!report) return [];
  const { longest } = report;
  const copy = () => make("div", { className: "card" }, caption(say("The longest copy, in words: {words}", longest)), prose(longest.prompt, make("mark", {}, longest.text)));
  return [factsOf(report.findings), ...(longest ? [copy()] : []), ...report.pairs.map(pair)];
}

export function samples(events, open) {
  const card = ({ step, prompt, text, reply }) =>
    make("div", { className: "card" }, caption(step ? say("Step {step}", { step }) : say("Before training")), continued(prompt, text, reply));
  const cards = make("div", { className: "stack excerpts" }, ...events.map(card));
  return events.length ? [make("details", { open }, make("summary", {}, say("Samples during training")), cards)] : [];
}

export function facts({ start, options, sources, folder, notices }) {
  const number = (value, maximumSignificantDigits = 3) => value.toLocaleString(language(), { maximumSignificantDigits });
  const rows = [[say("Sources"), sources.join("\n")]];
  if (start) {
    rows.push(
      [say("Speaker"), options.speaker],
      [say("Model"), start.model],
      [say("Method"), `${start.method === "lora" ? `LoRA, ${start.precision}` : say("Every weight")}, ${start.device}`],
      [say("Epochs"), number(start.epochs)],
      [say("Learning rate"), number(start.peak_learning_rate)],
      [say("Replay"), options.replay && number(options.replay)],
      [say("Data"), say("{tokens} tokens, and {held_out_tokens} held out", start)],
      [say("Memory"), say("about {size} GiB", { size: number(start.memory / 2 ** 30, 2) })],
      [say("Folder"), folder],
    );
  }
  return [factsOf(rows.filter(([, text]) => text)), ...notesOf(notices)];
}

// Two losses against the step, as SVG.

import { language, make, say } from "./shared.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [480, 200, 42, 10, 10, 22];

const fixed = (value, digits) => value.toLocaleString(language(), { minimumFractionDigits: digits, maximumFractionDigits: digits });

function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** Points are [step, loss]. */
export function curves(training, heldOut, steps) {
  const losses = [...training, ...heldOut].map(([, loss]) => loss);
  if (!losses.length) return [];
  const low = Math.min(...losses);
  const range = Math.max(...losses) - low || 1;
  const x = (step) => LEFT + ((WIDTH - LEFT - RIGHT) * step) / steps;
  const y = (loss) => HEIGHT - BOTTOM - ((HEIGHT - BOTTOM - TOP) * (loss - low)) / range;
  const label = (text, x, y, anchor) => shape("text", { x, y, "text-anchor": anchor }, text);
  const line = (points, name) =>
    shape("polyline", { class: name, points: points.map(([step, loss]) => `${x(step)},${y(loss)}`).join(" ") });

  const grid = [low, low + range / 2, low + range].flatMap((loss) => [
    shape("line", { x1: LEFT, x2: WIDTH - RIGHT, y1: y(loss), y2: y(loss) }),
    label(fixed(loss, 2), LEFT - 6, y(loss) + 4, "end"),
  ]);
  const dots = heldOut.map(([step, loss]) =>
    shape("circle", { class: "held", cx: x(step), cy: y(loss), r: 3 }, shape("title", {}, `${step}: ${fixed(loss, 3)}`)),
  );
  const chart = shape(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": say("Loss: lower is better") },
    ...grid,
    label("0", x(0), HEIGHT - 4, "start"),
    label(String(steps), x(steps), HEIGHT - 4, "end"),
    line(training, "trained"),
    line(heldOut, "held"),
    ...dots,
  );
  const key = (name, text, points) =>
    points.length ? [make("span", { className: name }, `${say(text)} ${fixed(points.at(-1)[1], 3)}`)] : [];
  const keys = [...key("trained", "training", training), ...key("held", "held out", heldOut)];
  return [make("p", { className: "bar quiet" }, say("Loss: lower is better"), ...keys), chart];
}

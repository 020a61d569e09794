// Words and elements. Text only ever enters the page as text nodes.

let words = {};
let encodings = [];

export function setUp(common) {
  ({ words, encodings } = common);
  document.documentElement.lang = common.language;
}

export const language = () => document.documentElement.lang;

const worded = (value) => (typeof value === "number" ? value.toLocaleString(language()) : value);

export const say = (english, values = {}) =>
  (words[english] ?? english).replace(/\{(\w+)\}/g, (_, key) => worded(values[key]));

export const byId = (id) => document.getElementById(id);

export const isShown = (id) => Boolean(byId(id)?.offsetParent);

export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export const button = (text, onclick, className = "small") => make("button", { type: "button", className, onclick }, text);

/** A click handler for which the second click of a double click does nothing. */
export const single = (action) => (event) => event.detail < 2 && action();

/** `stage` is [label, done, total]. Without one, the bar only shows that something is going on. */
export const progressOf = (stage) => make("progress", stage ? { value: stage[1], max: stage[2] } : {});

const drawn = new WeakMap();

/** Fill an element, unless it shows this data already: a click or a selection in it would be lost. */
export function draw(element, data, build) {
  const key = JSON.stringify(data);
  if (drawn.get(element) === key) return;
  drawn.set(element, key);
  element.replaceChildren(...build());
}

export const alertOf = (text) => (text ? [make("p", { className: "failure", role: "alert" }, text)] : []);

export const notesOf = (texts) => texts.map((text) => make("p", { className: "note" }, text));

export const factsOf = (rows) =>
  make("dl", {}, ...rows.flatMap(([label, text]) => [make("dt", {}, label), make("dd", {}, text)]));

/** `options` are [text, value] pairs. */
export function choice(label, options, chosen, choose) {
  const items = options.map(([text, value]) => make("option", { value, selected: value === chosen }, text));
  const select = make("select", { ariaLabel: label, onchange: () => choose(select.value) }, ...items);
  return make("label", { className: "bar" }, label, select);
}

export const encodingOptions = () => encodings;

export function encodingChoice(chosen, choose) {
  const unlisted = encodings.some(([, name]) => name === chosen) ? [] : [[chosen ?? "…", chosen ?? ""]];
  return choice(say("Encoding"), [...unlisted, ...encodings], chosen ?? "", choose);
}

/** Hands over each file that is chosen in an input, the same one twice too. */
export function whenFileChosen(id, take) {
  byId(id).onchange = async ({ target }) => {
    const [file] = target.files;
    if (!file) return;
    const small = file.size <= 64 * 2 ** 20; // a copy stays readable when the file changes
    const copy = small ? new File([await file.arrayBuffer()], file.name) : file;
    target.value = "";
    take(copy);
  };
}

export function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "text/plain;charset=utf-8" }));
  make("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 10000);
}

/** Hands over the files that are dropped on an element. */
export function whenDropped(id, take) {
  byId(id).ondragover = (event) => event.preventDefault();
  byId(id).ondrop = (event) => {
    event.preventDefault();
    take([...event.dataTransfer.files]);
  };
}

export const showTab = (number) =>
  document.querySelectorAll(".tab-container:not(.visually-hidden) [role=tab]")[number]?.click();

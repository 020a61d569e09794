// Words, elements and requests. Text only ever enters the page as text nodes.

let words = {};

export const useWords = (table) => (words = table);

export const say = (english, values = {}) =>
  (words[english] ?? english).replace(/\{(\w+)\}/g, (_, key) => values[key]);

export const byId = (id) => document.getElementById(id);

export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const drawn = new Map();

/** Fill an element, unless it shows this data already. */
export function draw(id, data, build) {
  const element = byId(id);
  const key = JSON.stringify(data);
  if (!element || (drawn.get(id) === key && element.hasChildNodes())) return;
  drawn.set(id, key);
  element.replaceChildren(...build());
}

export const alertOf = (text) => (text ? [make("p", { className: "failure", role: "alert" }, text)] : []);

export function tell(message) {
  Object.assign(byId("message"), { textContent: message, hidden: !message });
}

export async function request(path, options) {
  let response;
  try {
    response = await fetch(`/ui/${path}`, options);
  } catch (error) {
    if (error.name === "AbortError") throw error;
    throw new Error(say("The server does not answer. Your text is kept."));
  }
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? response.statusText);
}

export const get = async (path, options) => (await request(path, options)).json();

export const post = (path, value) => get(path, { method: "POST", body: JSON.stringify(value) });

/** Each line of a streamed response, parsed. */
export async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const whole = (rest + part.value).split("\n");
    rest = whole.pop();
    for (const line of whole) yield JSON.parse(line);
  }
}

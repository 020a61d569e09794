// Requests to the server, and what it is doing. `document` gets three events: "status" at each
// answer, "modelchange", and "reconnect" when a server that was away is back.

import { language, say } from "./shared.js";

export const LARGEST_FILE = 32 * 2 ** 20;
export const server = { state: "loading", loads: 0, context: null, fault: null };
let timer;

export class Fault extends Error {
  /** `away`: nothing was refused, so it can be tried again. `setting`: the one to change. */
  constructor(message, { away = false, locked = false, setting = null } = {}) {
    super(message);
    Object.assign(this, { away, locked, setting });
  }
}

export const noAnswer = () => new Fault(say("The server does not answer."), { away: true });

const tooLarge = () => new Fault(say("That is too large to send. The limit is 32 MiB."));

export async function request(path, options) {
  let response;
  try {
    response = await fetch(`/ui/${path}`, { headers: { "Accept-Language": language() }, ...options });
  } catch (error) {
    throw error.name === "AbortError" ? error : noAnswer();
  }
  if (response.ok) return response;
  if (response.status === 401) throw new Fault(say("The server asks for its key."), { away: true, locked: true });
  if (response.status === 413) throw tooLarge();
  const { error } = await response.json().catch(() => ({}));
  if (error && "setting" in error) throw new Fault(error.message, error);
  throw new Fault(say("The server failed (error {status}). Its window says why.", response));
}

async function answer(path, options) {
  const response = await request(path, { signal: AbortSignal.timeout(120_000), ...options });
  return response.json().catch(() => Promise.reject(noAnswer()));
}

export const get = (path, query) => answer(`${path}?${new URLSearchParams(query)}`);

export const post = (path, value = {}) => answer(path, { method: "POST", body: JSON.stringify(value) });

export async function upload(path, file, query, fields = {}) {
  if (file.size > LARGEST_FILE) throw tooLarge();
  const body = new FormData();
  for (const [name, value] of Object.entries({ file, ...fields })) body.append(name, value);
  return answer(`${path}?${new URLSearchParams(query)}`, { method: "POST", body });
}

/** Each line of a streamed response, parsed. */
export async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const whole = (rest + part.value).split("\n");
    rest = whole.pop();
    for (const line of whole) yield JSON.parse(line);
  }
}

export const on = (event, handler) => document.addEventListener(event, handler);

/** Asks now, and then again and again. */
export async function poll() {
  clearTimeout(timer);
  const before = { ...server };
  Object.assign(server, await get("status").then((status) => ({ ...status, fault: null }), (fault) => ({ fault })));
  const back = before.fault && !server.fault;
  const happened = {
    reconnect: back,
    modelchange: back || server.loads !== before.loads || server.context !== before.context,
    status: true,
  };
  for (const event in happened) if (happened[event]) document.dispatchEvent(new Event(event));
  clearTimeout(timer);
  timer = setTimeout(poll, server.state === "loading" || server.batch ? 500 : 1500);
}

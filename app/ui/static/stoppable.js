// One piece of work at a time, which can be stopped.

export class Stoppable {
  #controller = null;
  #done = Promise.resolve();

  get running() {
    return this.#controller !== null;
  }

  /** The work passes this to its requests. */
  get signal() {
    return this.#controller.signal;
  }

  /** Resolves once the work has stopped. */
  stop() {
    this.#controller?.abort();
    return this.#done;
  }

  /** `work` is an async function. `afterwards` is called when it no longer counts as running. */
  run(work, afterwards) {
    this.#controller = new AbortController();
    const working = work().finally(() => {
      this.#controller = null;
      afterwards();
    });
    this.#done = working.catch(() => {});
    return working;
  }
}

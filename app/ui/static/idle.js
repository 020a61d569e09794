// Gradio's loading screen leaves a timer behind that asks for every animation frame, for ever. That
// is a tenth of a core, taken from the model. Nothing names the timer, but frame requests are
// numbered in order, so a lone endless one shows as a steady gap of one between ours.

const STEADY_FRAMES = 30;

export async function stopLeftoverTimer() {
  for (let previous = -1, steady = 0; ; ) {
    let id;
    const next = new Promise((resolve) => (id = requestAnimationFrame(resolve)));
    if (id - previous === 1) return; // there is none
    steady = id - previous === 2 ? steady + 1 : 0;
    if (steady === STEADY_FRAMES) return cancelAnimationFrame(id - 1);
    previous = id;
    await next;
  }
}

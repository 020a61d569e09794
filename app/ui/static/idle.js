// Gradio's loading screen leaves a timer behind that asks for every animation frame, for ever. That
// is a tenth of a core, taken from the model. Nothing names the timer, but frame requests are
// numbered in order, so a lone endless one shows as a steady gap of one between ours.

const STEADY_FRAMES = 60;
const GIVE_UP_FRAMES = 600;

export async function stopLeftoverTimer() {
  let [previous, steady] = [0, 0];
  for (let frame = 0; frame < GIVE_UP_FRAMES; frame++) {
    let id;
    const next = new Promise((resolve) => (id = requestAnimationFrame(resolve)));
    steady = id - previous === 2 ? steady + 1 : 0;
    if (steady === STEADY_FRAMES) return cancelAnimationFrame(id - 1);
    previous = id;
    await next;
  }
}

// Gradio's loading screen leaves its stopwatch running on every animation frame, for ever. That is
// a tenth of a core, taken from the model. This page shows no stopwatch, so that one callback gets
// no frames. It must be loaded before Gradio, which keeps its own copy of the function.

{
  const STOPWATCH = /^\(\)=>\{\w+\(\w+,\(performance\.now\(\)-[\w()]+\)\/1e3\),\w+&&\w+\(\)\}$/;
  const request = window.requestAnimationFrame.bind(window);
  window.requestAnimationFrame = (callback) => (STOPWATCH.test(callback) ? 0 : request(callback));
}

// Window and level. One SVG filter turns the stored greys back into intensities, and those into the shades on show.
// Slices of earlier releases hold one window only, whose greys then stand in for the intensities.
const BAKED = { knots: [[0, 0], [255, 255]], window: [0, 255], is_ct: false };
// A slider's steps, and how many pixels of dragging change the level by one width.
const SLIDER_STEPS = 1000, DRAG_PER_WIDTH = 300;
let greys = BAKED;
let shownWindow = { level: 127.5, width: 255 };
// Hounsfield units mean the same in every CT, so the reader's window stays from one to the next.
let chosenCtWindow = null;

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function interpolate(points, x) {
  const after = points.findIndex(([at]) => at > x);
  if (after <= 0) return points.at(after)[1];
  const [[x0, y0], [x1, y1]] = [points[after - 1], points[after]];
  return y0 + ((y1 - y0) * (x - x0)) / (x1 - x0);
}

const intensityOf = (grey) => interpolate(greys.knots.map(([intensity, at]) => [at, intensity]), grey);

function widthLimits() {
  const span = intensityOf(255) - intensityOf(0);
  return [span / 100, span * 1.5];
}

// The level's slider runs along the stored greys and the width's is logarithmic, so both are finest where the scan is.
function showWindow(wanted) {
  const [narrowest, widest] = widthLimits();
  const level = clamp(wanted.level, intensityOf(0), intensityOf(255)), width = clamp(wanted.width, narrowest, widest);
  shownWindow = { level, width };
  const shades = Array.from({ length: 256 }, (_, grey) => clamp((intensityOf(grey) - level) / width + 0.5, 0, 1).toFixed(4));
  for (const channel of byId("shades").children) channel.setAttribute("tableValues", shades.join(" "));
  byId("level").value = (interpolate(greys.knots, level) / 255) * SLIDER_STEPS;
  byId("width").value = (Math.log(width / narrowest) / Math.log(widest / narrowest)) * SLIDER_STEPS;
  for (const [name, value] of Object.entries(shownWindow)) {
    byId(`${name}-value`).textContent = widest > 100 ? Math.round(value) : Number(value.toPrecision(2));
    byId(name).setAttribute("aria-valuetext", byId(`${name}-value`).textContent);
  }
  for (const button of byId("presets").children) {
    const preset = shared.windows[button.dataset.window];
    button.setAttribute("aria-pressed", preset[0] === level && preset[1] === width);
  }
}

function chooseWindow(changes) {
  showWindow({ ...shownWindow, ...changes });
  if (greys.is_ct) chosenCtWindow = shownWindow;
}

function resetWindow() {
  const [low, high] = greys.window;
  if (greys.is_ct) chosenCtWindow = null;
  showWindow({ level: (low + high) / 2, width: high - low });
}

function choosePreset(name) {
  const [level, width] = shared.windows[name];
  chooseWindow({ level, width });
}

function nextPreset() {
  const names = Object.keys(shared.windows), shown = byId("presets").querySelector("[aria-pressed=true]");
  if (greys.is_ct) choosePreset(names[(names.indexOf(shown?.dataset.window) + 1) % names.length]);
}

const slideLevel = (step) => chooseWindow({ level: intensityOf((step / SLIDER_STEPS) * 255) });

function slideWidth(step) {
  const [narrowest, widest] = widthLimits();
  chooseWindow({ width: narrowest * (widest / narrowest) ** (step / SLIDER_STEPS) });
}

// As in most viewers, dragging to the right widens the window, and dragging down darkens the scan.
function dragWindow(right, down) {
  const { level, width } = shownWindow;
  chooseWindow({ level: level + (width * down) / DRAG_PER_WIDTH, width: width * Math.exp(right / DRAG_PER_WIDTH) });
}

function showGreys(views) {
  greys = views?.greys ?? BAKED;
  byId("greys").hidden = !views?.window;
  byId("presets").hidden = !greys.is_ct;
  if (greys.is_ct && chosenCtWindow) showWindow(chosenCtWindow);
  else resetWindow();
}

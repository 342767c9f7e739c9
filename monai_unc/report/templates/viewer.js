// One case's planes.
const MAPS = ["calibrated_error", "uncertainty"];
// A wheel's click is about this many pixels, and a trackpad's movement adds up to it.
const WHEEL_CLICK = 100;
const FEW_CLASSES = 8;
let planeViews = [];
let activePlane = 0;
let activeRegion = 0;

// The whole plane, or a square around the region or the mask, in mm. Zooming always enlarges by half at least.
function viewBox({ size, spacing, box, regions }) {
  const whole = [size[0] * spacing[0], size[1] * spacing[1]], longest = Math.max(...whole);
  if (!byId("zoom").checked) return [0, 0, ...whole];
  const target = regions[activeRegion]?.box ?? box ?? [0, 0, ...size];
  const [left, top, right, bottom] = target.map((value, n) => value * spacing[n % 2]);
  const wanted = Math.max(1.6 * (right - left), 1.6 * (bottom - top), 24 * Math.min(...spacing), longest / 6);
  const [width, height] = whole.map((length) => Math.min(wanted, longest / 1.5, length));
  const start = (centre, length, end) => Math.min(Math.max(centre - length / 2, 0), end - length);
  return [start((left + right) / 2, width, whole[0]), start((top + bottom) / 2, height, whole[1]), width, height];
}

// Many outlines would hide the scan, so all but that of the region's class are then drawn thin.
function outlinePaths(outlines, classes) {
  return outlines.flatMap((loops, n) => {
    const d = loops.map(([x, y, ...steps]) => `M${x} ${y}l${steps.join(" ")}z`).join("");
    if (!d) return [];
    const { name, colour, regions } = classes[n], thin = classes.length > FEW_CLASSES && !regions[activeRegion];
    const line = svg("path", { d, stroke: colour, class: thin ? "thin" : "" }, svg("title", {}, name));
    return thin ? [line] : [svg("path", { d, class: "halo" }), line];
  });
}

function regionMark({ regions, spacing }, slice) {
  const mark = regions[activeRegion];
  if (!mark || slice.number < mark.first || slice.number > mark.last) return [];
  const [x, y, right, bottom] = mark.box.map((value, n) => (value + (n < 2 ? -0.5 : 0.5)) * spacing[n % 2]);
  return [svg("rect", { class: "region", x, y, width: right - x, height: bottom - y })];
}

function layers(plane, slice, classes) {
  const [width, height] = plane.size.map((voxels, n) => voxels * plane.spacing[n]);
  const image = (kind) => svg("image", { href: slice.layers[kind], class: kind, width, height, preserveAspectRatio: "none" });
  const transform = `scale(${plane.spacing[0] / 2} ${plane.spacing[1] / 2})`;
  return [
    ...["scan", ...MAPS].filter((kind) => slice.layers[kind]).map(image),
    svg("g", { class: "reference", transform }, ...outlinePaths(slice.reference ?? [], classes)),
    svg("g", { class: "mask", transform }, ...outlinePaths(slice.outlines, classes)),
    ...regionMark(plane, slice),
  ];
}

// Calls `step` with whole slices, in proportion to the wheel's or the trackpad's movement.
function onWheel(node, step) {
  let moved = 0;
  node.addEventListener("wheel", (event) => {
    if (event.ctrlKey) return;
    event.preventDefault();
    const pixels = event.deltaY * (event.deltaMode ? WHEEL_CLICK / 3 : 1);
    moved = pixels * moved < 0 ? pixels : moved + pixels;
    const isClick = Math.abs(pixels) >= WHEEL_CLICK / 2;
    const slices = isClick ? Math.sign(pixels) * Math.round(Math.abs(pixels) / WHEEL_CLICK) : Math.trunc(moved / WHEEL_CLICK);
    moved = isClick ? 0 : moved - slices * WHEEL_CLICK;
    if (slices) step(slices);
  });
}

function planeView(plane, position, classes) {
  const slices = [...plane.slices].sort((a, b) => a.number - b.number);
  const picture = svg("svg", { role: "img", "aria-label": plane.name });
  const sides = ["left", "right", "top", "bottom"];
  const letters = [...plane.letters].map((letter, n) => html("span", { class: `letter ${sides[n]}` }, letter));
  const frame = html("div", { class: "frame" }, picture, ...letters);
  const slider = html("input", { type: "range", max: slices.length - 1, tabindex: -1, "aria-label": `${plane.name} slice` });
  const caption = html("figcaption", { "aria-live": "polite" });
  const node = html("figure", { class: "plane", tabindex: 0 }, frame, slider, caption);
  slider.hidden = caption.hidden = plane.count === 1;
  slider.disabled = slices.length === 1;

  function draw() {
    const slice = slices[slider.valueAsNumber];
    picture.setAttribute("viewBox", viewBox(plane).join(" "));
    picture.replaceChildren(...layers(plane, slice, classes));
    caption.textContent = `${plane.name} ${slice.number} of ${plane.count}`;
  }
  function step(by) {
    slider.valueAsNumber += by;
    draw();
  }
  function toRegion() {
    const wanted = plane.regions[activeRegion]?.centre ?? plane.slices[0].number;
    const distances = slices.map(({ number }) => Math.abs(number - wanted));
    slider.value = distances.indexOf(Math.min(...distances));
    draw();
  }
  slider.addEventListener("input", draw);
  for (const kind of ["pointermove", "focusin"]) node.addEventListener(kind, () => activate(position));
  frame.addEventListener("dblclick", () => byId("enlarge").click());
  if (slices.length > 1) onWheel(frame, step);
  return { node, draw, step, toRegion };
}

function activate(position) {
  activePlane = position;
  planeViews.forEach(({ node }, n) => node.classList.toggle("active", n === position));
}

function focusPlane(position) {
  if (!planeViews[position]) return;
  activate(position);
  planeViews[position].node.focus({ preventScroll: true });
}

function showRegion(number) {
  const buttons = [...byId("regions").querySelectorAll("button")];
  activeRegion = buttons.length ? (number + buttons.length) % buttons.length : 0;
  buttons.forEach((button, n) => button.setAttribute("aria-pressed", n === activeRegion));
  planeViews.forEach(({ toRegion }) => toRegion());
}

function showPlanes(planes, classes) {
  planeViews = planes.map((plane, position) => planeView(plane, position, classes));
  byId("planes").replaceChildren(...planeViews.map(({ node }) => node));
  activate(activePlane < planes.length ? activePlane : 0);
  const slice = planes[0]?.slices[0];
  byId("layers").hidden = !slice;
  byId("show-reference").parentNode.hidden = !slice?.reference;
  showRegion(0);
}

// The two maps share their colours, so one shows at a time.
function chooseMap(chosen) {
  for (const map of MAPS.filter((map) => map !== chosen && byId(`show-${map}`))) byId(`show-${map}`).checked = false;
  byId("top").textContent = shared.tops[chosen];
}

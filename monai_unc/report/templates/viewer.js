// One case: its planes, and the facts beside them.
let planeViews = [];
let activePlane = 0;

// The whole plane, or a square around the mask, in mm.
function viewBox({ size, spacing, box }) {
  const whole = [0, 0, size[0] * spacing[0], size[1] * spacing[1]];
  if (!box || !byId("zoom").checked) return whole;
  const [left, top, right, bottom] = box.map((value, n) => value * spacing[n % 2]);
  const side = Math.max(right - left, bottom - top, 16 * Math.min(...spacing)) * 1.35;
  const [width, height] = [Math.min(side, whole[2]), Math.min(side, whole[3])];
  const start = (centre, length, end) => Math.min(Math.max(centre - length / 2, 0), end - length);
  return [start((left + right) / 2, width, whole[2]), start((top + bottom) / 2, height, whole[3]), width, height];
}

function layers(plane, slice, classes) {
  const [width, height] = plane.size.map((voxels, n) => voxels * plane.spacing[n]);
  const image = (href, kind) => svg("image", { href, class: kind, width, height, preserveAspectRatio: "none" });
  const outlines = slice.outlines.flatMap((loops, n) => {
    const d = loops.map(([x, y, ...steps]) => `M${x} ${y}l${steps.join(" ")}z`).join("");
    return [svg("path", { d, class: "halo" }), svg("path", { d, stroke: classes[n].colour })];
  });
  const halfVoxels = `scale(${plane.spacing[0] / 2} ${plane.spacing[1] / 2})`;
  return [
    ...(slice.layers.scan ? [image(slice.layers.scan, "scan")] : []),
    image(slice.layers.uncertainty, "uncertainty"),
    svg("g", { class: "mask", transform: halfVoxels }, ...outlines),
  ];
}

function planeView(plane, position, classes) {
  const first = plane.slices[0];
  const slices = [...plane.slices].sort((a, b) => a.number - b.number);
  const picture = svg("svg", { role: "img", "aria-label": plane.name });
  const sides = ["left", "right", "top", "bottom"];
  const letters = [...plane.letters].map((letter, n) => html("span", { class: `letter ${sides[n]}` }, letter));
  const frame = html("div", { class: "frame" }, picture, ...letters);
  const slider = html("input", { type: "range", max: slices.length - 1, "aria-label": `${plane.name} slice` });
  const caption = html("figcaption", {});
  const node = html("figure", { class: "plane" }, frame, slider, caption);
  slider.value = slices.indexOf(first);
  slider.hidden = caption.hidden = plane.count === 1;
  slider.disabled = slices.length === 1;

  function draw() {
    const slice = slices[slider.valueAsNumber];
    picture.setAttribute("viewBox", viewBox(plane).join(" "));
    picture.replaceChildren(...layers(plane, slice, classes));
    caption.textContent = `${plane.name} ${slice.number} of ${plane.count}${slice === first ? ", most doubtful" : ""}`;
  }
  function step(by) {
    slider.valueAsNumber += by;
    draw();
  }
  slider.addEventListener("input", draw);
  node.addEventListener("pointerenter", () => activate(position));
  frame.addEventListener("wheel", (event) => {
    if (slices.length === 1 || event.ctrlKey) return;
    event.preventDefault();
    step(Math.sign(event.deltaY));
  });
  draw();
  return { node, draw, step };
}

function activate(position) {
  activePlane = position;
  planeViews.forEach(({ node }, n) => node.classList.toggle("active", n === position));
}

function showCase(index) {
  const { case: name, flag, reasons, scores, classes, listed, views, problem } = stored(`case-${index}`);
  const planes = views?.planes ?? [];
  byId("case").hidden = false;
  byId("name").textContent = name;
  byId("flag").textContent = shared.flags[flag];
  byId("flag").className = `flag ${flag}`;
  byId("reasons").replaceChildren(...reasons.map((reason) => html("li", {}, reason)));
  const unseen = planes.length && !views.window;
  byId("problem").textContent = unseen ? "The scan has moved or changed, so the mask and map are shown without it." : problem;
  planeViews = planes.map((plane, position) => planeView(plane, position, classes));
  byId("planes").replaceChildren(...planeViews.map(({ node }) => node));
  activate(0);
  byId("layers").hidden = !planes.length;
  const selection = planes.some((plane) => plane.slices.length < plane.count) ? "Selected slices only. " : "";
  byId("window").textContent = selection + (views?.window ? `Window: ${views.window}.` : "");
  byId("details").hidden = flag === "failed";
  const inOrder = listed.map((number) => classes[number]);
  byId("classes").replaceChildren(
    ...inOrder.map(({ name, colour, facts }) =>
      html("li", {}, html("i", { style: `background:${colour}` }), html("bdi", {}, name), " ", html("span", {}, facts)),
    ),
  );
  const scored = Object.keys(shared.among).filter((score) => typeof scores[score] === "number");
  byId("among").replaceChildren(...scored.map((score) => amongPlot(score, scores[score])));
  byId("band").replaceChildren(bandPlot(inOrder.slice(0, 4)));
}

byId("zoom").addEventListener("change", () => planeViews.forEach(({ draw }) => draw()));

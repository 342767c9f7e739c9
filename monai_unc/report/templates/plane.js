// One plane of a case: its slice with the maps and outlines, the part of it that is in view, and the crosshair.
const MAPS = ["calibrated_error", "uncertainty"];
const FEW_CLASSES = 8;
const MOST_ZOOM = 16;
// The planes whose slices a plane's columns and its rows lie in.
const CROSSED = { Axial: ["Sagittal", "Coronal"], Coronal: ["Sagittal", "Axial"], Sagittal: ["Coronal", "Axial"] };

// The box of one loop of an outline, in voxels.
function loopBox(loop) {
  const points = [[], []], at = [0, 0];
  loop.forEach((step, n) => points[n % 2].push((at[n % 2] += step) / 2));
  const [[left, right], [top, bottom]] = points.map(extent);
  return [left, top, right, bottom];
}

// The mark of a place in a plane: its region's, or a square around a lesion on the slice through its centre.
function markOf(plane, { region, voxel, voxels }) {
  if (!voxel || !plane.axes) return plane.regions[region];
  const [through, down, across] = plane.axes.map((axis) => voxel[axis]), [width, height] = plane.size;
  const x = plane.steps[1] > 0 ? across : width - 1 - across, y = plane.steps[0] > 0 ? down : height - 1 - down;
  const reach = Math.ceil(0.8 * voxels ** (plane.count > 1 ? 1 / 3 : 1 / 2)) + 1, number = through + 1;
  return { first: number, centre: number, last: number, box: [x - reach, y - reach, x + 1 + reach, y + 1 + reach] };
}

// The slice and the box that show a place: those of its mark, or of its structure's widest piece.
function locatePlace(plane, place) {
  const mark = markOf(plane, place), { structure } = place;
  if (mark) return { number: mark.centre, box: mark.box };
  const area = ({ box: [left, top, right, bottom] }) => (right - left) * (bottom - top);
  const pieces = plane.slices.flatMap(({ number, outlines }) => (outlines[structure] ?? []).map((loop) => ({ number, box: loopBox(loop) })));
  return pieces.sort((a, b) => area(b) - area(a))[0] ?? { number: plane.slices[0].number, box: plane.box ?? [0, 0, ...plane.size] };
}

// Many outlines would hide the scan, so all but that of the place's structure are then drawn thin.
function outlinePaths(outlines, classes) {
  return outlines.flatMap((loops, n) => {
    const d = loops.map(([x, y, ...steps]) => `M${x} ${y}l${steps.join(" ")}z`).join("");
    if (!d) return [];
    const { name, colour } = classes[n], thin = classes.length > FEW_CLASSES && n !== activePlace.structure;
    const line = svg("path", { d, stroke: colour, class: thin ? "thin" : "" }, svg("title", {}, name));
    return thin ? [line] : [svg("path", { d, class: "halo" }), line];
  });
}

function regionMark(plane, slice) {
  const mark = markOf(plane, activePlace), { spacing } = plane;
  if (!mark || slice.number < mark.first || slice.number > mark.last) return [];
  const [x, y, right, bottom] = mark.box.map((value, n) => (value + (n < 2 ? -0.5 : 0.5)) * spacing[n % 2]);
  return [svg("rect", { class: "region", x, y, width: right - x, height: bottom - y })];
}

function layers(plane, slice, classes) {
  const [width, height] = plane.size.map((voxels, n) => voxels * plane.spacing[n]);
  const image = (kind) => svg("image", { href: slice.layers[kind], class: kind, width, height, preserveAspectRatio: "none" });
  const transform = `scale(${plane.spacing[0] / 2} ${plane.spacing[1] / 2})`;
  const outlined = (kind, outlines) => svg("g", { class: kind, transform }, ...outlinePaths(outlines ?? [], classes));
  return [
    ...["scan", ...MAPS].filter((kind) => slice.layers[kind]).map(image),
    outlined("reference", slice.reference),
    outlined("original", slice.original),
    outlined("mask", slice.outlines),
    ...regionMark(plane, slice),
  ];
}

// Lengths are in mm. `zoom` is 1 for the whole plane, and `centre` is the point in the middle of the picture.
function planeView(plane, position, classes) {
  const slices = [...plane.slices].sort((a, b) => a.number - b.number);
  const whole = plane.size.map((voxels, n) => voxels * plane.spacing[n]), longest = Math.max(...whole);
  let zoom = 1, centre = [0, 0], target = null;

  const content = svg("g", {}), crosshair = svg("path", { class: "crosshair" });
  const picture = svg("svg", { role: "img", "aria-label": plane.name }, content, crosshair);
  const sides = ["left", "right", "top", "bottom"];
  const letters = [...plane.letters].map((letter, n) => html("span", { class: `letter ${sides[n]}` }, letter));
  const frame = html("div", { class: "frame" }, picture, ...letters);
  const slider = html("input", { type: "range", max: slices.length - 1, tabindex: -1, "aria-label": `${plane.name} slice` });
  const track = html("span", { class: "track" }, slider);
  const caption = html("figcaption", { "aria-live": "polite" });
  const node = html("figure", { class: "plane", tabindex: 0 }, frame, html("div", { class: "slice" }, caption, track));
  track.parentNode.hidden = plane.count === 1;
  slider.disabled = slices.length === 1;

  const shownLengths = () => whole.map((length) => Math.min(longest / zoom, length));
  const inPlane = ({ clientX, clientY }) => {
    const { x, y } = new DOMPoint(clientX, clientY).matrixTransform(picture.getScreenCTM().inverse());
    return [x, y];
  };
  // The planes that cross this one, if the page knows which way their slices run.
  const crossed = () => {
    const others = (CROSSED[plane.name] ?? []).map((name) => planeViews.find((other) => other.name === name));
    return others.length && others.every(Boolean) && "backwards" in plane ? others : null;
  };
  const crossing = () => crossed()?.map((other, n) => (other.depth() + 0.5) * plane.spacing[n]);

  // The lines leave a gap where they meet, so that they do not hide what was pointed at.
  function drawCrosshair() {
    const [x, y] = crossing() ?? [], gap = longest / zoom / 25;
    if (x !== undefined) crosshair.setAttribute("d", `M${x} ${y - gap}V0M${x} ${y + gap}V${whole[1]}M${x - gap} ${y}H0M${x + gap} ${y}H${whole[0]}`);
  }
  function look() {
    const lengths = shownLengths();
    centre = centre.map((at, n) => clamp(at, lengths[n] / 2, whole[n] - lengths[n] / 2));
    picture.setAttribute("viewBox", [...centre.map((at, n) => at - lengths[n] / 2), ...lengths].join(" "));
    frame.classList.toggle("zoomed", zoom > 1);
    drawCrosshair();
  }
  function draw() {
    const slice = slices[slider.valueAsNumber];
    content.replaceChildren(...layers(plane, slice, classes));
    caption.textContent = `${plane.name} ${slice.number} of ${plane.count}`;
    for (const other of crossed() ?? []) other.drawCrosshair();
  }
  function toSlice(wanted) {
    const distances = slices.map(({ number }) => Math.abs(number - wanted));
    slider.value = distances.indexOf(Math.min(...distances));
    draw();
  }

  const view = {
    node,
    name: plane.name,
    hasSlices: slices.length > 1,
    axis: plane.axes?.[0],
    drawCrosshair,
    toSlice,
    sliceNumber: () => slices[slider.valueAsNumber].number,
    hasSlice: (wanted) => slices.some(({ number }) => number === wanted),
    // Puts a tick on the slider for each of these slices.
    markSlices(numbers) {
      const tick = (position) => html("i", { style: `--at:${position / Math.max(slices.length - 1, 1)}` });
      track.append(...slices.flatMap(({ number }, position) => (numbers.includes(number) ? [tick(position)] : [])));
    },
    isLinked: () => Boolean(crossed()),
    isZoomed: () => zoom > 1,
    // The column or row of the other planes in which the shown slice lies.
    depth() {
      const { number } = slices[slider.valueAsNumber];
      return plane.backwards ? plane.count - number : number - 1;
    },
    toDepth: (depth) => toSlice(plane.backwards ? plane.count - depth : depth + 1),
    step(by) {
      slider.valueAsNumber += by;
      draw();
    },
    toPlace() {
      target = locatePlace(plane, activePlace);
      toSlice(target.number);
      view.resetZoom();
    },
    // Shows the whole plane, or under "Zoom" a square around the place, which always enlarges by half at least.
    resetZoom() {
      const [left, top, right, bottom] = target.box.map((value, n) => value * plane.spacing[n % 2]);
      const wanted = Math.max(1.6 * (right - left), 1.6 * (bottom - top), 24 * Math.min(...plane.spacing), longest / 6);
      zoom = byId("zoom").checked ? Math.max(longest / wanted, 1.5) : 1;
      centre = [(left + right) / 2, (top + bottom) / 2];
      look();
    },
    // Keeps the point under `pointer` where it is. Without one, a whole plane zooms towards the place.
    magnify(factor, pointer) {
      if (!pointer && zoom === 1) centre = plane.spacing.map((length, n) => ((target.box[n] + target.box[n + 2]) / 2) * length);
      const fixed = pointer ? inPlane(pointer) : centre, before = zoom;
      zoom = clamp(zoom * factor, 1, MOST_ZOOM);
      centre = centre.map((at, n) => fixed[n] + ((at - fixed[n]) * before) / zoom);
      look();
    },
    pan(...pixels) {
      const { a: pixelsPerMm } = picture.getScreenCTM();
      centre = centre.map((at, n) => at - pixels[n] / pixelsPerMm);
      look();
    },
    pointAt(pointer) {
      const others = crossed(), point = inPlane(pointer);
      if (!others) return;
      byId("show-crosshair").checked = true;
      others.forEach((other, n) => other.toDepth(Math.floor(point[n] / plane.spacing[n])));
      for (const other of others) other.followCrosshair();
    },
    followCrosshair() {
      const point = crossing(), lengths = shownLengths();
      if (point.some((at, n) => Math.abs(at - centre[n]) > 0.4 * lengths[n])) centre = point;
      look();
    },
  };
  slider.addEventListener("input", draw);
  for (const kind of ["pointermove", "pointerdown", "focusin"]) node.addEventListener(kind, () => activate(position));
  frame.addEventListener("dblclick", toggleOnePlane);
  onWheel(frame, view);
  onPointers(frame, view);
  return view;
}

// One plane of a case: its slice with the maps and outlines, the part of it that is in view, and the crosshair.
const MAPS = ["calibrated_error", "uncertainty"];
const FEW_CLASSES = 8;
const MOST_ZOOM = 16;
// Fingers never pinch back exactly, so a smaller zoom than this counts as none.
const LEAST_ZOOM = 1.15;
// The planes whose slices a plane's columns and its rows lie in.
const CROSSED = { Axial: ["Sagittal", "Coronal"], Coronal: ["Sagittal", "Axial"], Sagittal: ["Coronal", "Axial"] };

// The box of one loop of an outline, in voxels.
function loopBox(loop) {
  const points = [[], []], at = [0, 0];
  loop.forEach((step, n) => points[n % 2].push((at[n % 2] += step) / 2));
  const [[left, right], [top, bottom]] = points.map(extent);
  return [left, top, right, bottom];
}

const boxArea = ([left, top, right, bottom]) => (right - left) * (bottom - top);

// A box of starts and stops along the file's axes, as left, top, right and bottom in a plane.
function boxInPlane(plane, box) {
  const along = (axis, step, length) => (step > 0 ? box[axis] : [length - box[axis][1], length - box[axis][0]]);
  const [top, bottom] = along(plane.axes[1], plane.steps[0], plane.size[1]), [left, right] = along(plane.axes[2], plane.steps[1], plane.size[0]);
  return [left, top, right, bottom];
}

// The mark of a place in a plane: its region's or its lesion's box. Releases up to 0.4.0 stored no box of a lesion.
// It is then that of the outline around its centre, or of the centre alone if the lesion has no outline.
function markOf(plane, { region, structure, voxel, box, isCandidate }) {
  if (!voxel || !plane.axes) return plane.regions[region];
  const [through] = plane.axes, centre = voxel[through] + 1;
  if (box) return { first: box[through][0] + 1, centre, last: box[through][1], box: boxInPlane(plane, box) };
  const point = boxInPlane(plane, voxel.map((at) => [at, at + 1])), slice = plane.slices.find(({ number }) => number === centre);
  const loops = (!isCandidate && (slice?.original ?? slice?.outlines)?.[structure]) || [];
  const around = loops.map(loopBox).filter((sides) => sides.every((side, n) => (n < 2 ? side <= point[n] : side >= point[n])));
  return { first: centre, centre, last: centre, box: around.sort((a, b) => boxArea(a) - boxArea(b))[0] ?? point };
}

// The slice and the box that show a place: those of its mark, or of its structure's widest piece.
function locatePlace(plane, place) {
  const mark = markOf(plane, place), { structure } = place;
  if (mark) return { number: mark.centre, box: mark.box };
  const pieces = plane.slices.flatMap(({ number, outlines }) => (outlines[structure] ?? []).map((loop) => ({ number, box: loopBox(loop) })));
  return pieces.sort((a, b) => boxArea(b.box) - boxArea(a.box))[0] ?? { number: plane.slices[0].number, box: plane.box ?? [0, 0, ...plane.size] };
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
  let zoom = 1, centre = [0, 0], target = null, shownNumber = 0;

  const content = svg("g", {}), crosshair = svg("path", { class: "crosshair" });
  const picture = svg("svg", { role: "img", "aria-label": plane.name }, content, crosshair);
  const sides = ["left", "right", "top", "bottom"];
  const letters = [...plane.letters].map((letter, n) => html("span", { class: `letter ${sides[n]}` }, letter));
  const sign = html("p", { class: "sign", role: "status" });
  const frame = html("div", { class: "frame" }, picture, ...letters, sign);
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
    frame.classList.toggle("zoomed", view.isZoomed());
    drawCrosshair();
  }
  // The page may hold only some slices. `gap` says so where the one on show is not the one that was asked for.
  function draw(gap = "") {
    const slice = slices[slider.valueAsNumber];
    shownNumber = slice.number;
    content.replaceChildren(...layers(plane, slice, classes));
    caption.textContent = `${plane.name} ${slice.number} of ${plane.count}`;
    sign.textContent = gap;
    for (const other of crossed() ?? []) other.drawCrosshair();
  }
  function distanceText(count) {
    const [other] = crossed() ?? [], thickness = other?.spacing[CROSSED[other.name].indexOf(plane.name)];
    return thickness ? `${Number((count * thickness).toPrecision(3))} mm` : `${count} slice${count > 1 ? "s" : ""}`;
  }
  function toSlice(number) {
    const wanted = clamp(number, 1, plane.count), distances = slices.map((slice) => Math.abs(slice.number - wanted));
    const distance = Math.min(...distances);
    slider.value = distances.indexOf(distance);
    draw(distance ? `This page lacks slice ${wanted}. This one is ${distanceText(distance)} away.` : "");
  }
  // Draws the slice that the slider has moved to, by a step in the direction `by`.
  function drawStep(by) {
    const { number } = slices[slider.valueAsNumber], distance = Math.abs(number - shownNumber);
    const passed = slices.filter((slice) => (slice.number - number) * (slice.number - shownNumber) < 0).length;
    if (distance - 1 > passed) return draw(`A jump of ${distanceText(distance)}: this page lacks slices in between.`);
    draw(!distance && (by > 0 ? number < plane.count : number > 1) ? "This page has no further slice." : "");
  }

  const view = {
    node,
    name: plane.name,
    hasSlices: slices.length > 1,
    axis: plane.axes?.[0],
    drawCrosshair,
    spacing: plane.spacing,
    // Puts a tick on the slider for each of these slices.
    markSlices(numbers) {
      const tick = (position) => html("i", { style: `--at:${position / Math.max(slices.length - 1, 1)}` });
      track.append(...slices.flatMap(({ number }, position) => (numbers.includes(number) ? [tick(position)] : [])));
    },
    isLinked: () => Boolean(crossed()),
    isZoomed: () => zoom >= LEAST_ZOOM,
    settle() {
      if (!view.isZoomed()) zoom = 1;
      look();
    },
    remembered() {
      const before = { position: slider.value, centre, gap: sign.textContent };
      return () => {
        [slider.value, centre] = [before.position, before.centre];
        draw(before.gap);
        look();
      };
    },
    // The column or row of the other planes in which the shown slice lies.
    depth() {
      const { number } = slices[slider.valueAsNumber];
      return plane.backwards ? plane.count - number : number - 1;
    },
    toDepth: (depth) => toSlice(plane.backwards ? plane.count - depth : depth + 1),
    step(by) {
      slider.valueAsNumber += by;
      drawStep(by);
    },
    toPlace() {
      target = locatePlace(plane, activePlace);
      toSlice(target.number);
      view.resetZoom();
    },
    // Shows a slice with all of its strongest doubt in view. A plane that was zoomed by hand zooms no further in.
    toDoubt(number) {
      const before = zoom;
      toSlice(number);
      target = { box: slices[slider.valueAsNumber].doubt ?? [0, 0, ...plane.size], leastZoom: 1 };
      view.resetZoom(true);
      if (!byId("zoom").checked) view.magnify(Math.min(before / zoom, 1));
    },
    // Shows the whole plane, or under "Zoom" a square around the place, which enlarges by half at least.
    resetZoom(isOn = byId("zoom").checked) {
      const [left, top, right, bottom] = target.box.map((value, n) => value * plane.spacing[n % 2]);
      const wanted = Math.max(1.6 * (right - left), 1.6 * (bottom - top), 24 * Math.min(...plane.spacing), longest / 6);
      zoom = isOn ? Math.max(longest / wanted, target.leastZoom ?? 1.5) : 1;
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
  slider.addEventListener("input", () => drawStep(0));
  for (const kind of ["pointermove", "pointerdown", "focusin"]) node.addEventListener(kind, () => activate(position));
  onWheel(frame, view);
  onPointers(frame, view);
  return view;
}

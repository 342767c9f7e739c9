// The facts of one case.
function slicesShown(planes) {
  const withMask = (plane) => plane.slices.filter((slice) => slice.outlines.some((loops) => loops.length)).length;
  if (planes.every((plane) => plane.slices.length === plane.count)) return "";
  return planes.every((plane) => withMask(plane) === plane.with_mask && plane.box) ? "Every slice of the mask. " : "Selected slices only. ";
}

function showCase(row) {
  const { case: name, flag, verdict, reasons, regions, regionClasses, scores, classes, listed, views, problem } = stored(`case-${row.dataset.index}`);
  const planes = views?.planes ?? [];
  byId("name").textContent = name;
  byId("flag").textContent = shared.flags[flag];
  byId("flag").className = `flag ${flag}`;
  byId("verdict").textContent = isCorrected(row) ? `Before the correction: ${verdict}` : verdict;
  byId("whose").hidden = !isCorrected(row);
  byId("reasons").replaceChildren(...reasons.map((reason) => html("li", {}, reason)));
  const unseen = planes.length && !views.window;
  byId("problem").textContent = unseen ? "The scan has moved or changed, so the mask and map are shown without it." : problem;
  const regionButton = (text, n) => html("button", { "data-region": n, tabindex: -1, title: text }, n + 1, html("bdi", {}, `. ${text}`));
  byId("regions").replaceChildren(regions.length ? "Look at" : "", ...regions.map(regionButton));
  showPlanes(planes, classes.map((each, n) => ({ ...each, regions: regionClasses.map((own) => own === n) })));
  byId("window").textContent = slicesShown(planes) + (views?.window ? `Window: ${views.window}.` : "");
  byId("details").hidden = byId("caution").hidden = flag === "failed";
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

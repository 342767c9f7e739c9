// The facts of one case.
// What the run says that the open case waits for, if someone has decided or changed it.
let whyPending = "";

function slicesShown(planes) {
  const withMask = (plane) => plane.slices.filter((slice) => slice.outlines.some((loops) => loops.length)).length;
  if (planes.every((plane) => plane.slices.length === plane.count)) return "";
  return planes.every((plane) => withMask(plane) === plane.with_mask && plane.box) ? "Every slice of the mask. " : "Selected slices only. ";
}

function windowNote(views) {
  if (!views?.window || views.window === "as stored") return "";
  return `${views.greys ? "First window" : "Stored in one window"}: ${views.window}.`;
}

function showReasons(main, further) {
  const item = (reason) => html("li", {}, reason);
  byId("reasons").replaceChildren(...main.map(item));
  if (!further.length) return;
  const more = html("button", { class: "link" }, `${further.length} more`);
  more.addEventListener("click", () => byId("reasons").replaceChildren(...[...main, ...further].map(item)));
  byId("reasons").lastChild.append(" ", more);
}

// Scrolls back to the case's name, verdict and pictures. Someone who types in the search keeps that in view.
function scrollToCase() {
  byId("case").scrollTop = byId("viewer").scrollTop = 0;
  if (document.activeElement !== byId("search")) byId("viewer").scrollIntoView();
}

// The case's facts are those of `case_facts` in worklist.py, with `views` and `problem` from page.py.
function showCase(row) {
  const facts = stored(`case-${row.dataset.index}`);
  const { case: name, flag, verdict, reasons, furtherReasons, places, scores, classes, listed, views, problem } = facts;
  const planes = views?.planes ?? [];
  byId("name").textContent = name;
  byId("flag").textContent = shared.flags[flag];
  byId("flag").className = `flag ${flag}`;
  byId("drawn").hidden = byId("why").hidden = !row.dataset.audit;
  const corrected = hasUsableCorrection(row);
  byId("verdict").textContent = corrected ? `Before the correction: ${verdict}` : verdict;
  for (const words of document.querySelectorAll(".whose")) words.hidden = !corrected;
  byId("mask-name").textContent = corrected ? "Corrected mask" : "Mask";
  whyPending = facts.pending;
  showReasons(reasons, furtherReasons);
  const unseen = planes.length && !views.window;
  byId("problem").textContent = unseen ? "The scan has moved or changed, so the mask and map are shown without it." : problem;
  showGreys(views);
  showPlanes(planes, classes, places, needsReview(row) ? "Look at" : "Least certain");
  showFindings(facts, needsReview(row));
  byId("window").textContent = slicesShown(planes) + windowNote(views);
  byId("details").hidden = byId("caution").hidden = flag === "failed";
  const inOrder = listed.map((number) => classes[number]);
  const badge = (n) => (classes[n].isFlagged ? html("b", { class: "flag review" }, shared.flags.review) : "");
  const classItem = (n) => html("li", {}, html("button", { "data-structure": n }, ...classKey(classes[n])), " ", badge(n), " ", html("span", {}, classes[n].facts));
  byId("classes").replaceChildren(...listed.map(classItem));
  const scored = Object.keys(shared.among).filter((score) => typeof scores[score] === "number");
  byId("among").replaceChildren(...scored.map((score) => amongPlot(score, scores[score])));
  byId("band").replaceChildren(bandPlot(inOrder.slice(0, 4)));
}

// The open case's listed slices and its lesions, which lead into the pictures.
let listedSlices = { axis: null, numbers: [], title: "" };
let lesions = [];

const planeAcross = (axis) => planeViews.findIndex((view) => view.axis === axis);
// The position so many steps on in a list that goes round. A list that has not been entered is at -1.
const stepped = (position, by, count) => (position < 0 && by < 0 ? count - 1 : (position + by + count) % count);

// The position in the list is kept apart from the slice on show, so that scrolling in between skips nothing.
function markListedSlice(position) {
  const { numbers, title } = Object.assign(listedSlices, { position });
  byId("slice-step").textContent = position < 0 ? `${title}: ${numbers.length}` : `${title}: ${position + 1} of ${numbers.length}`;
  [...byId("slices").children].forEach((button, n) => button.setAttribute("aria-pressed", n === position));
}

function showListedSlice(position) {
  const plane = planeAcross(listedSlices.axis);
  if (plane < 0) return;
  markListedSlice(position);
  focusPlane(plane);
  planeViews[plane].toDoubt(listedSlices.numbers[position]);
}

function stepListedSlice(by) {
  const { position, numbers } = listedSlices;
  if (numbers.length) showListedSlice(stepped(position, by, numbers.length));
}

function markLesion() {
  const position = lesions.indexOf(activePlace);
  byId("lesion-step").textContent = position < 0 ? "Lesions" : `Lesion ${position + 1} of ${lesions.length} listed: ${activePlace.text}`;
  byId("lesion-steps").classList.toggle("current", position >= 0);
  byId("lesions").querySelectorAll("button").forEach((button, n) => button.setAttribute("aria-pressed", n === position));
}

function stepLesion(by) {
  if (lesions.length) showPlace(lesions[stepped(lesions.indexOf(activePlace), by, lesions.length)]);
}

// Every mask has slices that are less certain than the others. Only those of a flagged one are said to need fixing.
function showFindings(facts, isFlagged) {
  listedSlices = { ...facts.slicesToFix, title: isFlagged ? "Slices to fix" : "Least certain slices" };
  lesions = facts.lesions;
  const { axis, numbers, title } = listedSlices, view = planeViews[planeAcross(axis)];
  view?.markSlices(numbers);
  byId("case").classList.toggle("flagged", isFlagged);
  byId("slices-title").textContent = title;
  byId("slices").replaceChildren(...numbers.map((number, n) => html("button", { "data-slice": n, ...(view ? {} : { disabled: "" }) }, number)));
  byId("slices").parentNode.hidden = !numbers.length;
  byId("slice-steps").hidden = !numbers.length || !view;
  markListedSlice(-1);
  const lesionItem = ({ text, isCandidate }, n) => html("li", { class: isCandidate ? "candidate" : "" }, html("button", { "data-lesion": n }, html("bdi", {}, text)));
  byId("lesion-counts").textContent = facts.lesionCounts;
  byId("lesions").replaceChildren(...lesions.map(lesionItem));
  byId("lesions").parentNode.hidden = byId("lesion-steps").hidden = !lesions.length;
  markLesion();
}

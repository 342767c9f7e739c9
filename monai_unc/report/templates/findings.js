// The open case's slices to fix and its lesions, which stand beside the pictures and lead into them.
let slicesToFix = { axis: null, numbers: [] };
let lesions = [];

const planeAcross = (axis) => planeViews.findIndex((view) => view.axis === axis);

function showSliceToFix(number) {
  const position = planeAcross(slicesToFix.axis);
  if (position < 0) return;
  focusPlane(position);
  planeViews[position].toSlice(number);
}

// Goes on from the slice on show, if that is one of them. Those that a crowded page lacks are skipped.
function stepSliceToFix(by) {
  const view = planeViews[planeAcross(slicesToFix.axis)];
  const numbers = slicesToFix.numbers.filter((number) => view?.hasSlice(number));
  if (!numbers.length) return;
  const position = slicesToFix.isStepping ? numbers.indexOf(view.sliceNumber()) : -1;
  slicesToFix.isStepping = true;
  showSliceToFix(position < 0 ? numbers[0] : numbers.at((position + by) % numbers.length));
}

function showFindings(facts) {
  ({ slicesToFix, lesions } = facts);
  const view = planeViews[planeAcross(slicesToFix.axis)];
  view?.markSlices(slicesToFix.numbers);
  const sliceButton = (number) => html("button", { "data-slice": number, ...(view?.hasSlice(number) ? {} : { disabled: "" }) }, number);
  byId("slices").replaceChildren(...slicesToFix.numbers.map(sliceButton));
  byId("slices").parentNode.hidden = !slicesToFix.numbers.length;
  const lesionItem = ({ text, isCandidate }, n) => html("li", { class: isCandidate ? "candidate" : "" }, html("button", { "data-lesion": n }, html("bdi", {}, text)));
  const more = facts.moreLesions ? [html("li", { class: "faint" }, `${facts.moreLesions} more are in lesions.csv.`)] : [];
  byId("lesions").replaceChildren(...lesions.map(lesionItem), ...more);
  byId("lesions").parentNode.hidden = !lesions.length;
}

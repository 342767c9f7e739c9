// Showing the state, and changing it by keys and clicks.
function choose(select, value) {
  select.value = value;
  if (select.selectedIndex < 0) select.selectedIndex = 0;
  return select.value;
}

function render() {
  if (state.tab !== "cohort") state.tab = USUAL.tab;
  document.body.dataset.tab = state.tab;
  for (const button of document.querySelectorAll("nav button")) button.setAttribute("aria-pressed", button.value === state.tab);
  if (byId("search").value !== state.search) byId("search").value = state.search;
  byId("more").checked = state.columns === "all";
  state.only = choose(byId("only"), state.only);
  state.group = choose(byId("group"), state.group);
  showReviews();
  sortRows();
  filterRows();
  openRow(wantedRow());
  byId("grouped").hidden = !state.group;
  if (state.group) showGroups(shared.groups[state.group - 1]);
}

// Browsers limit how often the address may change, so under a held key it waits until the key is let go.
function stepCase(by, event) {
  const from = isPaused ? namedRow() : current;
  const row = from && !from.hidden ? (neighbour(by, from) ?? from) : listed()[0];
  keepingFocus(() => row && go({ case: row.dataset.case }, event.repeat ? "later" : "push"));
}

const deciding = (decision) => (event) => decide(decision, event);
const toggling = (id) => () => byId(id)?.click();
const ZOOM_STEP = 1.4;
const magnifying = (factor) => () => planeViews[activePlane]?.magnify(factor);
const KEYS = {
  arrowdown: (event) => stepCase(1, event),
  arrowup: (event) => stepCase(-1, event),
  arrowright: () => planeViews[activePlane]?.step(1),
  arrowleft: () => planeViews[activePlane]?.step(-1),
  1: () => focusPlane(0),
  2: () => focusPlane(1),
  3: () => focusPlane(2),
  g: (event) => stepPlace(event.shiftKey ? -1 : 1),
  s: (event) => stepListedSlice(event.shiftKey ? -1 : 1),
  p: (event) => stepLesion(event.shiftKey ? -1 : 1),
  a: deciding("accept"),
  r: deciding("reject"),
  e: deciding("edit"),
  x: (event) => event.repeat || undo(),
  n() {
    if (!current || !knowsReader()) return;
    byId("note").focus();
    toEndOfNote();
  },
  "/": () => byId("search").focus(),
  c: toggling("show-calibrated_error"),
  u: toggling("show-uncertainty"),
  m: toggling("show-mask"),
  l: toggling("show-reference"),
  o: toggling("show-original"),
  b: toggling("show-region"),
  h: toggling("show-crosshair"),
  w: nextPreset,
  0: resetView,
  "+": magnifying(ZOOM_STEP),
  "=": magnifying(ZOOM_STEP),
  "-": magnifying(1 / ZOOM_STEP),
  z: toggling("zoom"),
  f: toggleOnePlane,
};

function actionFor({ key, target, isComposing }) {
  if (isComposing) return null;
  // A letter on a drop-down list chooses among its options.
  if (target.matches("select") && key.length === 1) return null;
  if (target.matches(".slider input") && /^Arrow(Left|Right)$/.test(key)) return null;
  if (!target.matches("#search, #note")) return KEYS[key.toLowerCase()];
  if (key === "Enter" || key === "Escape") return () => keepingFocus(() => target.blur());
  return target.matches("#search") && /^Arrow(Up|Down)$/.test(key) ? KEYS[key.toLowerCase()] : null;
}

let typesInFilter = false;
// A browser selects the whole note for someone who arrives by the Tab key. Typing replaces only what the reader selected.
let selectsUnasked = false;
document.addEventListener("pointerdown", () => (typesInFilter = selectsUnasked = false));
document.addEventListener("keydown", (event) => {
  typesInFilter = event.target.matches("#only");
  if (event.key === "Tab") selectsUnasked = true;
  else if (event.ctrlKey || event.metaKey || /^(Arrow|Home|End)/.test(event.key)) selectsUnasked = false;
  // A held Enter would click the focused button again and again.
  if (event.repeat && event.key === "Enter") return event.preventDefault();
  const action = actionFor(event);
  if (event.ctrlKey || event.metaKey || event.altKey || state.tab !== "cases") return;
  if (!action && /^\p{L}$/u.test(event.key) && !event.target.matches("#search, #note, select")) typedAt = event.timeStamp;
  if (!action) return;
  event.preventDefault();
  action(event);
});
// A slider that was dragged hands the arrow keys back to the slices.
document.addEventListener("pointerup", ({ target }) => target.matches?.(".slider input") && setTimeout(() => target.blur()));
document.addEventListener("keyup", () => writeAddress("push"));

// These buttons change the review. One that kept the focus would be pressed again by the Space that is meant to scroll.
const CHANGES_REVIEW = "[data-decide], #undo, #export, #claim, #reader, [data-reader]";
const focusCase = () => byId(isPaused ? "pause" : "viewer").focus({ preventScroll: true });
document.addEventListener("mousedown", (event) => event.target.closest(CHANGES_REVIEW) && event.preventDefault());

document.addEventListener("click", (event) => {
  const { target } = event;
  const button = target.closest("button"), header = target.closest("#worklist th"), row = target.closest("tr[data-case]");
  if (target.closest("nav button")) go({ tab: button.value });
  if (button?.dataset.decide) decide(button.getAttribute("aria-pressed") === "true" ? "undecided" : button.dataset.decide, event);
  if (button?.dataset.reader) setReader(button.dataset.reader);
  if (button?.id === "undo" && event.detail < 2) undo();
  if (button?.matches(CHANGES_REVIEW)) focusCase();
  if (button?.dataset.stepSlice) stepListedSlice(Number(button.dataset.stepSlice));
  if (button?.dataset.stepLesion) stepLesion(Number(button.dataset.stepLesion));
  if (button?.dataset.place) showPlace(places[button.dataset.place]);
  if (button?.dataset.layout) chooseLayout(button.dataset.layout);
  if (button?.dataset.window) choosePreset(button.dataset.window);
  if (button?.dataset.structure) showPlace({ structure: Number(button.dataset.structure) });
  if (button?.dataset.lesion) showPlace(lesions[button.dataset.lesion]);
  if (button?.dataset.slice) showListedSlice(Number(button.dataset.slice));
  if (button?.matches("[data-structure], [data-lesion], [data-slice]")) byId("viewer").scrollIntoView();
  if (row) go({ tab: "cases", columns: "", case: row.dataset.case, ...(body.contains(row) ? {} : { search: "", only: "" }) });
  if (header) {
    const again = header.getAttribute("aria-sort") === "ascending";
    go({ sort: header.dataset.column, order: again ? "descending" : "ascending" });
  }
});

const on = (id, kind, action) => byId(id)?.addEventListener(kind, ({ target }) => action(target));
const known = () => (current ? state.case : "");
on("search", "input", ({ value }) => go({ search: value, case: known() }, state.search && value ? "replace" : "push"));
// Someone who types in the filter keeps the focus there, or their next letter would be taken for a decision.
on("only", "change", ({ value }) => {
  const filter = () => go({ only: value, case: known() });
  if (typesInFilter) filter();
  else keepingFocus(filter);
});
on("more", "change", ({ checked }) => go({ columns: checked ? "all" : "" }));
on("group", "change", ({ value }) => go({ group: value }));
on("note", "click", knowsReader);
for (const kind of ["focus", "beforeinput"]) on("note", kind, () => selectsUnasked && toEndOfNote());
on("note", "input", ({ value }) => writeNote(value));
on("reader", "click", askForReader);
on("claim", "click", claimLeftovers);
on("export", "click", exportReview);
on("zoom", "change", () => planeViews.forEach((view) => view.resetZoom()));
on("level", "input", ({ valueAsNumber }) => slideLevel(valueAsNumber));
on("width", "input", ({ valueAsNumber }) => slideWidth(valueAsNumber));
on("reset-window", "click", resetView);
on("opacity", "input", () => showMap());
for (const map of MAPS) on(`show-${map}`, "change", ({ checked }) => showMap(checked ? map : null));
window.addEventListener("popstate", followAddress);
window.addEventListener("storage", render);
window.addEventListener("beforeunload", (event) => unsaved.size && event.preventDefault());
showMap();
followAddress();

// The open case's planes together: which are on show, the place that they show, and the legend.
let planeViews = [];
let activePlane = 0;
let isOnePlane = false;
let shownClasses = [];
// A place is { text, structure, region }: a class's number, and a region's unless it is the whole structure.
// A lesion has its centre's `voxel` and its `box` in place of a region.
let places = [];
let activePlace = {};

function activate(position) {
  activePlane = position;
  planeViews.forEach(({ node }, n) => node.classList.toggle("active", n === position));
  byId("planes").classList.toggle("one", isOnePlane || planeViews.length === 1);
  const layout = isOnePlane ? String(position) : "all";
  for (const button of byId("layouts").children) button.setAttribute("aria-pressed", button.dataset.layout === layout);
}

function focusPlane(position) {
  if (!planeViews[position]) return;
  activate(position);
  planeViews[position].node.focus({ preventScroll: true });
}

// `layout` is "all", or the position of the plane to show alone.
function chooseLayout(layout) {
  isOnePlane = layout !== "all";
  activate(isOnePlane ? Number(layout) : activePlane);
}

const toggleOnePlane = () => chooseLayout(isOnePlane ? "all" : activePlane);
const classKey = ({ name, colour }) => [html("i", { class: "swatch", style: `background:${colour}` }), html("bdi", {}, name)];

function showLegend() {
  const many = shownClasses.length > FEW_CLASSES;
  const named = many ? shownClasses.filter((_, n) => n === activePlace.structure) : shownClasses;
  const keys = named.map((structure) => html("span", {}, ...classKey(structure)));
  byId("legend").replaceChildren(...keys, many ? html("span", { class: "faint" }, "Thin lines: the other structures") : "");
}

function showPlace(place) {
  activePlace = place;
  byId("regions").querySelectorAll("button").forEach((button, n) => button.setAttribute("aria-pressed", places[n] === place));
  for (const view of planeViews) view.toPlace();
  showLegend();
  markLesion();
}

function stepPlace(by) {
  if (places.length) showPlace(places[stepped(places.indexOf(activePlace), by, places.length)]);
}

function resetView() {
  resetWindow();
  byId("zoom").checked = false;
  for (const view of planeViews) view.resetZoom();
}

// Returns a function that brings the planes and the crosshair back to where they are now.
function rememberedPlanes() {
  const restores = planeViews.map((view) => view.remembered()), { checked } = byId("show-crosshair");
  return () => {
    byId("show-crosshair").checked = checked;
    for (const restore of restores) restore();
  };
}

function showPlanes(planes, classes, casePlaces, lead) {
  shownClasses = classes;
  places = casePlaces;
  planeViews = planes.map((plane, position) => planeView(plane, position, classes));
  byId("planes").replaceChildren(...planeViews.map(({ node }) => node));
  const layoutButton = (layout, text) => html("button", { "data-layout": layout }, text);
  byId("layouts").replaceChildren(layoutButton("all", "All planes"), ...planes.map(({ name }, n) => layoutButton(n, name)));
  byId("layouts").hidden = planes.length < 2;
  // A region keeps the number that it has in the case's files.
  const placeButton = ({ text, region }, n) =>
    html("button", { "data-place": n, tabindex: -1, title: text }, region === undefined ? "•" : region + 1, html("bdi", {}, region === undefined ? ` ${text}` : `. ${text}`));
  byId("regions").replaceChildren(places.length ? lead : "", ...places.map(placeButton));
  activate(activePlane < planes.length ? activePlane : 0);
  const slice = planes[0]?.slices[0];
  for (const id of ["places", "stage"]) byId(id).hidden = !slice;
  byId("show-reference").parentNode.hidden = !slice?.reference;
  byId("show-original").parentNode.hidden = !slice?.original;
  byId("show-crosshair").parentNode.hidden = !planeViews[0]?.isLinked();
  showPlace(places[0] ?? {});
}

// The two maps share their colours, so one shows at a time. On a colour picture, a map could be taken for the tissue's
// own colour, so the picture is then grey.
function showMap(chosen) {
  const switches = MAPS.map((map) => byId(`show-${map}`)).filter(Boolean);
  if (chosen) {
    for (const other of switches) other.checked = other.id === `show-${chosen}`;
    byId("top").textContent = shared.tops[chosen];
  }
  const opacity = byId("opacity").valueAsNumber / 100;
  byId("planes").style.setProperty("--opacity", opacity);
  byId("saturation").setAttribute("values", opacity && switches.some(({ checked }) => checked) ? 0 : 1);
}

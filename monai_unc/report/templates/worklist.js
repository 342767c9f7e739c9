// Choosing, sorting and filtering cases; tabs and keys.
const body = byId("worklist").tBodies[0];
const rows = [...body.rows];
const headers = [...byId("worklist").tHead.rows[0].cells];
const listed = () => [...body.rows].filter((row) => !row.hidden);
let current;

function choose(row) {
  if (!row) return;
  current?.removeAttribute("aria-current");
  current = row;
  row.setAttribute("aria-current", "true");
  showCase(row.dataset.index);
  row.scrollIntoView({ block: "nearest" });
}

function filter() {
  const words = byId("search").value.trim().toLowerCase(), flags = byId("only").value;
  for (const row of rows) {
    const text = `${row.cells[1].textContent} ${row.cells[3].textContent}`.toLowerCase();
    row.hidden = !text.includes(words) || (flags !== "" && !flags.split(" ").includes(row.dataset.flag));
  }
  const shown = listed();
  byId("listed").textContent = shown.length < rows.length ? `${shown.length} of ${rows.length} shown` : "";
  if (current?.hidden) choose(shown[0]);
}

// Failed and empty cases stay on top in every order, and missing values go last.
function sortBy(column) {
  const descending = headers[column].getAttribute("aria-sort") === "ascending";
  headers.forEach((header) => header.removeAttribute("aria-sort"));
  headers[column].setAttribute("aria-sort", descending ? "descending" : "ascending");
  const collator = new Intl.Collator(undefined, { numeric: true });
  const pinned = (row) => ["failed", "empty"].includes(row.dataset.flag);
  const missing = (row) => row.cells[column].dataset.value === "";
  const compare = (a, b) =>
    "value" in a.dataset ? a.dataset.value - b.dataset.value : collator.compare(a.textContent, b.textContent);
  const order = (a, b) =>
    pinned(b) - pinned(a) || missing(a) - missing(b) || compare(a.cells[column], b.cells[column]) * (descending ? -1 : 1);
  for (const row of [...rows].sort(order)) body.append(row);
}

function showTab(name) {
  for (const button of document.querySelectorAll("[data-tab]")) {
    button.setAttribute("aria-pressed", button.dataset.tab === name);
    byId(button.dataset.tab).hidden = button.dataset.tab !== name;
  }
}

const KEYS = {
  arrowdown: () => choose(listed()[listed().indexOf(current) + 1]),
  arrowup: () => choose(listed()[listed().indexOf(current) - 1]),
  arrowright: () => planeViews[activePlane]?.step(1),
  arrowleft: () => planeViews[activePlane]?.step(-1),
  u: () => byId("show-uncertainty").click(),
  m: () => byId("show-mask").click(),
  z: () => byId("zoom").click(),
};

document.addEventListener("keydown", (event) => {
  const action = KEYS[event.key.toLowerCase()];
  const taken = event.target.matches("[type=search], select") || event.ctrlKey || event.metaKey || event.altKey;
  const sliding = event.target.matches("[type=range]") && /Left|Right/.test(event.key);
  if (!action || taken || sliding || byId("cases").hidden) return;
  event.preventDefault();
  action();
});
document.addEventListener("click", ({ target }) => {
  const row = target.closest("tr[data-index]"), header = target.closest("#worklist th");
  if (target.dataset.tab) showTab(target.dataset.tab);
  if (header) sortBy(header.cellIndex);
  if (row) {
    showTab("cases");
    choose(rows[row.dataset.index]);
  }
});
byId("search").addEventListener("input", filter);
byId("only").addEventListener("change", filter);
filter();
choose(rows[0]);

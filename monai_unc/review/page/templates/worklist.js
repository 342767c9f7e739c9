// The list of cases: which are shown, in which order, and which one is open.
const body = byId("worklist").tBodies[0];
const rows = [...body.rows];
const headers = [...byId("worklist").tHead.rows[0].cells];
const columnOf = (name) => Math.max(headers.findIndex((header) => header.dataset.column === name), 0);
const cell = (row, name) => row.cells[columnOf(name)];
const listed = () => [...body.rows].filter((row) => !row.hidden);
const namedRow = () => rows.find((row) => row.dataset.case === state.case.normalize());
const neighbour = (by, row = current) => listed()[listed().indexOf(row) + by];
const needsReview = (row) => ["failed", "empty", "review"].includes(row.dataset.flag);
const collator = new Intl.Collator(undefined, { numeric: true });
let current = null;
let sortedBy = "rank ascending";

// Without accents or case, so that "cote" finds "Côté".
const SPELLINGS = { ß: "ss", ø: "o", ł: "l", đ: "d", ı: "i", æ: "ae", œ: "oe" };
const plain = (text) => text.toLowerCase().normalize("NFKD").replace(/\p{M}/gu, "").replace(/[ßøłđıæœ]/g, (letter) => SPELLINGS[letter]);
const SEARCHED = ["case", "worst", "decision", "note", "reasons"];
// A flag or a verdict that denies something, as "Not flagged" does, is found only by a search that denies it too.
const DENIAL = /\b(?:not|no|nothing) [^|.,]*/g;

function searchedText(row, withDenials) {
  const flags = [...cell(row, "flag").children].map((flag) => flag.textContent);
  const judged = plain([needsReview(row) ? "flagged" : "", ...flags, row.dataset.verdict].join(" | "));
  return [withDenials ? judged : judged.replace(DENIAL, ""), ...SEARCHED.map((name) => plain(cell(row, name).textContent))].join(" | ");
}

// The rows that have the search's words as a phrase or, if none does and they deny nothing, in any order.
function foundRows() {
  const words = plain(state.search).replace(/^\s*un(flagged|calibrated)\s*$/, "not $1").split(/\s+/).filter(Boolean);
  if (!words.length) return rows;
  const denies = `${words.join(" ")} `.search(DENIAL) >= 0;
  const texts = rows.map((row) => searchedText(row, denies));
  const withPhrase = rows.filter((_, n) => texts[n].includes(words.join(" ")));
  return withPhrase.length || denies ? withPhrase : rows.filter((_, n) => words.every((word) => texts[n].includes(word)));
}

function filterRows() {
  const found = new Set(foundRows()), kinds = state.only.split(" ");
  for (const row of rows) {
    const chosen = !state.only || [row.dataset.flag, row.dataset.audit, row.dataset.decision, row.dataset.mine, row.dataset.sent, ...row.dataset.structures.split(" ")].some((kind) => kinds.includes(kind));
    row.hidden = !(chosen && found.has(row)) && row.dataset.case !== linkedCase;
  }
  const shown = listed().length;
  byId("listed").textContent = shown < rows.length ? `${shown} of ${rows.length} shown` : "";
}

// Failed and empty cases stay on top in every order, and missing values go last.
function sortRows() {
  const column = columnOf(state.sort), descending = state.order === "descending";
  if (sortedBy === `${state.sort} ${state.order}`) return;
  sortedBy = `${state.sort} ${state.order}`;
  headers.forEach((header) => header.removeAttribute("aria-sort"));
  headers[column].setAttribute("aria-sort", descending ? "descending" : "ascending");
  const pinned = (row) => ["failed", "empty"].includes(row.dataset.flag);
  const missing = (row) => (row.cells[column].dataset.value ?? row.cells[column].textContent) === "";
  const compare = (a, b) =>
    "value" in a.dataset ? a.dataset.value - b.dataset.value : collator.compare(a.textContent, b.textContent);
  const order = (a, b) =>
    pinned(b) - pinned(a) || missing(a) - missing(b) || compare(a.cells[column], b.cells[column]) * (descending ? -1 : 1);
  for (const row of [...rows].sort(order)) body.append(row);
  byId("scroller").scrollTop = 0;
}

// The case that the address names, or the first one if that is filtered out. An unknown name opens no other case.
function wantedRow() {
  if (isPaused) return null;
  const named = namedRow();
  if (named && !named.hidden) return named;
  return named || !state.case ? (listed()[0] ?? null) : null;
}

// Only the open case's row is a stop for the Tab key.
function openRow(row) {
  byId("case").hidden = !row;
  byId("no-case").hidden = Boolean(row) || isPaused;
  byId("pause").hidden = !isPaused;
  if (row) state.case = row.dataset.case;
  if (row !== current) {
    // On the next case, Space or Enter would press the button again, and letters would go into another note.
    if (byId("review").contains(document.activeElement)) byId("viewer").focus({ preventScroll: true });
    current?.removeAttribute("aria-current");
    current?.querySelector("button").setAttribute("tabindex", -1);
    current = row;
    if (!row) return;
    row.setAttribute("aria-current", "true");
    row.querySelector("button").setAttribute("tabindex", 0);
    showCase(row);
    row.cells[columnOf("case")].scrollIntoView({ block: "nearest" });
    scrollToCase();
  }
  if (row) showReview(row);
}

// After `change` has opened another case, the focus is on the same plane of it, or on its row.
function keepingFocus(change) {
  const inPlanes = byId("planes").contains(document.activeElement);
  change();
  if (isPaused) byId("pause").focus();
  else if (inPlanes && planeViews.length) focusPlane(activePlane);
  else if (!byId("case").contains(document.activeElement)) current?.querySelector("button").focus({ preventScroll: true });
}

// The reviewer's decisions. The browser keeps each under its mask's id, on top of what the run has kept.
const UNDECIDED = { decision: null, note: "" };
const unsaved = new Map();
const storageKey = (row) => `monai-unc ${row.dataset.mask}`;
const keptWithRun = (row) => shared.kept[row.dataset.index] ?? UNDECIDED;
const summary = ({ decision, note }) => JSON.stringify([decision, note.trim()]);

function ownEntry(row) {
  try {
    return unsaved.get(row) ?? JSON.parse(localStorage.getItem(storageKey(row)));
  } catch {
    return null;
  }
}

// An entry lists what it was made over and what of it was exported. Anything else in the run is someone's later word.
function reviewOf(row) {
  const own = ownEntry(row), kept = keptWithRun(row);
  return own && (kept === UNDECIDED || own.follows.includes(summary(kept))) ? own : kept;
}

function store(row, changes, follows = keptWithRun(row)) {
  const { decision, note, follows: earlier = [] } = { ...reviewOf(row), ...changes };
  const entry = { decision, note, follows: [...new Set([...earlier, summary(follows)])] };
  try {
    localStorage.setItem(storageKey(row), JSON.stringify(entry));
    unsaved.delete(row);
  } catch {
    unsaved.set(row, entry);
  }
  byId("unsaved").hidden = !unsaved.size;
}

function showReviews() {
  for (const row of rows) {
    const { decision, note } = reviewOf(row);
    row.dataset.decision = decision ?? "undecided";
    cell(row, "decision").textContent = shared.decisions[decision] ?? "";
    cell(row, "note").textContent = note;
  }
  const decided = rows.filter((row) => row.dataset.decision !== "undecided").length;
  byId("progress").value = decided;
  byId("decided").textContent = `${decided} of ${rows.length} decided`;
}

function showReview(row) {
  const { decision, note } = reviewOf(row);
  for (const button of byId("review").querySelectorAll("[data-decide]")) {
    button.setAttribute("aria-pressed", button.dataset.decide === decision);
    button.disabled = button.dataset.decide === "accept" && row.dataset.flag === "failed";
  }
  if (byId("note").value !== note) byId("note").value = note;
}

// Deciding moves on to the next case. Taking a decision back stays.
function decide(decision) {
  if (!current || (decision === "accept" && current.dataset.flag === "failed")) return;
  const next = (decision && neighbour(1)) || current;
  store(current, { decision });
  byId("last").textContent = `${current.dataset.case}: ${(shared.decisions[decision] ?? "undecided").toLowerCase()}`;
  keepingFocus(() => go({ case: next.dataset.case }));
}

// The apostrophe keeps a spreadsheet from running the cell as a formula. `monai-unc report` takes it off again.
const csvCell = (text) => `"${text.replace(/^(?='*\s*[=+\-@#])/, "'").replaceAll('"', '""')}"`;

function exportReview() {
  const lines = rows.map((row) => {
    const review = reviewOf(row), withdrawn = review.follows?.some((each) => each !== summary(UNDECIDED));
    if (review.follows) store(row, {}, review);
    const decision = review.decision ?? (withdrawn ? "undecided" : "");
    return [row.dataset.case, decision, review.note.trim(), row.dataset.mask].map(csvCell).join(",");
  });
  const text = `\ufeff${["case,decision,note,mask_id", ...lines].join("\r\n")}\r\n`;
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  html("a", { href, download: "decisions.csv" }).click();
}

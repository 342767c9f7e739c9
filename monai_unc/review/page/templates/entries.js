// The review's entries: those that the run has kept, and those made in this browser. The rules are those of
// records/decisions.py. An entry is { mask, reader, kind, value, time }, and its kind is "decision" or "note".
const modelsMask = (mask) => mask.split("-")[0];
const isCorrected = (row) => row.dataset.mask !== modelsMask(row.dataset.mask);
const sameReader = (first, second) => first.toLowerCase() === second.toLowerCase();
const sameSubject = (a, b) => sameReader(a.reader, b.reader) && a.kind === b.kind && (a.kind === "note" || a.mask === b.mask);
const endOf = (entry) => entry.until ?? entry.time;

// All pages that are opened from files may share one storage, so each key holds its mask's id.
const entriesKey = (row) => `monai-unc entries ${modelsMask(row.dataset.mask)}`;
const unsaved = new Map();

function recall(key) {
  try {
    return unsaved.get(key) ?? JSON.parse(localStorage.getItem(key));
  } catch {
    return null;
  }
}

function remember(key, value) {
  try {
    localStorage.setItem(key, JSON.stringify(value));
    unsaved.delete(key);
  } catch {
    unsaved.set(key, value);
  }
  byId("unsaved").hidden = !unsaved.size;
}

const hasUsableCorrection = (row) => isCorrected(row) && !row.dataset.unusable;
const keptEntries = (row) => shared.kept[row.dataset.index];
const browserEntries = (row) => recall(entriesKey(row)) ?? [];
const latestOf = (entries) => entries.filter((entry) => !entries.some((other) => sameSubject(other, entry) && other.time > entry.time));

// Version 0.3.0 kept one decision and note for each mask, with no reader or time. What of that is nowhere else
// counts as unnamed until someone claims it.
const leftoverKey = (row) => `monai-unc ${modelsMask(row.dataset.mask)}`;

function leftovers(row) {
  const left = recall(leftoverKey(row));
  if (!left || left.claimed) return [];
  const about = { mask: modelsMask(row.dataset.mask), reader: "unnamed", time: 0, when: "" };
  const isKept = ({ kind, value }) =>
    keptEntries(row).some((entry) => entry.kind === kind && (entry.value === value || (entry.replaces && sameReader(entry.reader, "unnamed"))));
  return ["decision", "note"].map((kind) => ({ ...about, kind, value: left[kind]?.trim() })).filter((entry) => entry.value && !isKept(entry));
}

// Pages up to version 0.4.0 had other ids for the same masks. What they left in this browser is taken over.
for (const row of rows) {
  const ids = shared.formerIds[row.dataset.index], former = Object.keys(ids)[0];
  const renewed = (recall(`monai-unc entries ${former}`) ?? []).map((entry) => ({ ...entry, mask: ids[entry.mask] ?? entry.mask.replace(former, ids[former]) }));
  const missing = renewed.filter((entry) => !browserEntries(row).some((other) => sameReader(other.reader, entry.reader) && other.kind === entry.kind && other.time >= entry.time));
  if (missing.length) remember(entriesKey(row), [...browserEntries(row), ...missing]);
  if (recall(`monai-unc ${former}`) && !recall(leftoverKey(row))) remember(leftoverKey(row), recall(`monai-unc ${former}`));
}

// The entries that their readers have not replaced.
function standingEntries(row) {
  const made = latestOf(browserEntries(row)), kept = [...keptEntries(row), ...leftovers(row)];
  const follows = (later, entry) => sameSubject(later, entry) && later.time > endOf(entry);
  return [
    ...kept.filter((entry) => !made.some((later) => follows(later, entry))),
    ...made.filter((entry) => !kept.some((later) => later.replaces && follows(later, entry))),
  ];
}

// A corrected mask that has no decision of its own keeps those of the version that was last decided on.
// A typed row that is unclear about its mask accepts none.
function reviewOf(row) {
  const entries = standingEntries(row).filter(({ value }) => value.trim());
  const decisions = entries.filter(({ kind, value }) => kind === "decision" && value !== "undecided");
  const last = decisions.toSorted((a, b) => a.time - b.time).at(-1);
  const isEarlier = isCorrected(row) && Boolean(last) && !decisions.some(({ mask }) => mask === row.dataset.mask);
  const deciding = decisions.filter(({ mask, value, isUnclear }) => mask === (isEarlier ? last.mask : row.dataset.mask) && !(isUnclear && value === "accept"));
  const choices = [...new Set(deciding.map(({ value }) => value))];
  const notes = entries.filter(({ kind }) => kind === "note");
  return { decision: choices.length > 1 ? "disputed" : (choices[0] ?? "undecided"), isEarlier, decisions, notes };
}

// An entry is dated after its reader's others even if the clock says otherwise, so that it replaces them.
// Decisions are all kept, for undoing. Of a note, which changes with each letter, only the last state is.
function addEntry(row, fields) {
  const entry = { mask: row.dataset.mask, ...fields }, earlier = browserEntries(row);
  const replaced = [...keptEntries(row), ...earlier].filter((other) => sameSubject(other, entry));
  entry.time = Math.max(Date.now(), ...replaced.map((other) => endOf(other) + 1));
  remember(entriesKey(row), [...earlier.filter((other) => entry.kind !== "note" || !sameSubject(other, entry)), entry]);
}

// The browser's entries as they were when it last exported them.
const exportedKey = (row) => `${entriesKey(row)} exported`;

// This browser's standing entries that the run lacks, each with whether it has been exported.
// Taking something back is no news to a run that has never been told of it.
function unsentEntries(row) {
  const kept = keptEntries(row), exported = recall(exportedKey(row)) ?? [];
  const isIn = (entries, entry) => entries.some((other) => sameSubject(other, entry) && other.time >= entry.time);
  const takesBack = ({ kind, value }) => (kind === "note" ? !value.trim() : value === "undecided");
  return latestOf(browserEntries(row))
    .filter((entry) => !isIn(kept.filter(({ replaces }) => replaces), entry))
    .filter((entry) => !takesBack(entry) || [...kept, ...exported].some((other) => sameSubject(other, entry)))
    .map((entry) => ({ ...entry, isExported: isIn(exported, entry) }));
}

// The apostrophe keeps a spreadsheet from running the cell as a formula. `monai-unc report` takes it off again.
const csvCell = (text) => `"${text.replace(/^(?='*\s*[=+\-@#])/, "'").replaceAll('"', '""')}"`;

// A row for each mask on which a reader has made an entry in this browser. Excel leaves such times as they are.
function csvRows(reader) {
  const timeOf = (entry) => (entry ? new Date(entry.time).toISOString() : "");
  return rows.flatMap((row) => {
    const entries = latestOf(browserEntries(row)).filter((entry) => sameReader(entry.reader, reader));
    return [...new Set(entries.map(({ mask }) => mask))].map((mask) => {
      const [decision, note] = ["decision", "note"].map((kind) => entries.find((entry) => entry.mask === mask && entry.kind === kind));
      const cells = [row.dataset.case, decision?.value ?? "", note?.value.trim() ?? "", mask, (decision ?? note).reader];
      return [...cells, timeOf(decision ?? note), timeOf(note)].map(csvCell).join(",");
    });
  });
}

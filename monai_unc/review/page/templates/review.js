// Who is reading, and how they decide, undo, write notes and export.
// Nobody can have looked at a case that the last decision opened fewer milliseconds ago than this.
const GLANCE = 300;
let openedByDecision = { row: null, at: 0 };
// A letter that is no key of the page's shows that someone is typing words, which decide nothing for so many milliseconds.
const TYPING = 1000;
let typedAt = -TYPING;

// The name lasts as long as the tab, so that the next person at this browser is asked for theirs.
const READER_KEY = "monai-unc reader";
let reader = "";
try {
  reader = sessionStorage.getItem(READER_KEY) ?? "";
} catch {
  byId("unsaved").hidden = false;
}

// Those who have made entries in this browser and then those whom the run knows, each in one spelling.
function earlierReaders() {
  const entries = [...rows.flatMap(browserEntries), ...rows.flatMap(keptEntries).filter(({ replaces }) => replaces)];
  return readersOf(entries);
}

function askForReader() {
  const names = earlierReaders(), earlier = names.length ? `\nEarlier names: ${names.join("; ")}` : "";
  return setReader(prompt(`Who is reading? Your name or initials go with each of your decisions and notes.${earlier}`, reader));
}

function setReader(answer) {
  const name = answer?.normalize("NFKC").replace(/\s+/g, " ").trim();
  if (!name) return false;
  reader = name;
  render();
  try {
    sessionStorage.setItem(READER_KEY, reader);
  } catch {
    byId("unsaved").hidden = false;
  }
  return true;
}

const knowsReader = () => Boolean(reader) || askForReader();
const isMine = (entry) => sameReader(entry.reader, reader);
const say = (text) => (byId("last").textContent = byId("last").title = text);
const unique = (texts) => [...new Set(texts)];
const readersOf = (entries) => unique(entries.map((entry) => entry.reader)).filter((name, n, all) => all.findIndex((other) => sameReader(name, other)) === n);
// A failed case has no mask to accept, and one whose changed file is unusable shows none.
const canBeAccepted = (row) => row.dataset.flag !== "failed" && !row.dataset.unusable;

// Two of the reader's own decisions stand if their times cannot tell which came later. Then neither is theirs.
function myDecision(row, { decisions } = reviewOf(row)) {
  const choices = unique(decisions.filter((entry) => isMine(entry) && entry.mask === row.dataset.mask && !entry.isUnclear).map(({ value }) => value));
  return choices.length === 1 ? choices[0] : "undecided";
}

function showReviews() {
  for (const row of rows) {
    const review = reviewOf(row), { decision, isEarlier, decisions, notes } = review;
    const several = unique([...decisions, ...notes].map((entry) => entry.reader.toLowerCase())).length > 1;
    row.dataset.decision = decision;
    row.dataset.mine = myDecision(row, review) === "undecided" ? "not-mine" : "mine";
    cell(row, "decision").replaceChildren(shared.decisions[decision] ?? "", isEarlier ? html("small", {}, " before correction") : "");
    cell(row, "note").textContent = unique(notes.map((note) => (several ? `${note.reader}: ${note.value}` : note.value))).join("; ");
  }
  showStanding();
  byId("reader").textContent = reader ? `Reader: ${reader}` : "Enter your name";
  byId("leftovers").hidden = !rows.some((row) => leftovers(row).length);
}

function describeEntry(entry, row) {
  const when = entry.when ?? `${new Date(entry.time).toISOString().slice(0, 16).replace("T", " ")} UTC`;
  const version = isCorrected(row) ? "before the correction" : "of a correction that was undone";
  const details = [when, entry.mask === row.dataset.mask ? "" : version, entry.isUnclear && "unclear which mask"].filter(Boolean).join(", ");
  const what = entry.kind === "note" ? `“${entry.value.trim()}”` : shared.decisions[entry.value].toLowerCase();
  return `${entry.reader}: ${what}${details && ` (${details})`}`;
}

function describeChange(row, { decision, isEarlier }) {
  if (row.dataset.unusable) return "The mask's file was changed, and cannot be used. The case is held back until it is saved again.";
  if (isCorrected(row)) {
    const corrected = "This mask was corrected, and the solid outlines show the correction. The flag, colours, regions and scores are those from before.";
    return [corrected, isEarlier && "The decision was made before this correction.", !row.dataset.sent && whyPending].filter(Boolean).join(" ");
  }
  if (whyPending && !row.dataset.sent && decision !== "disputed") return whyPending;
  if (decision === "reject" && row.dataset.flag !== "failed") return "This mask was rejected. Do not use it or its volumes.";
  if (decision === "disputed") return "The decisions about this mask disagree. It stays disputed until a reader changes theirs.";
  return "";
}

function showReview(row) {
  const review = reviewOf(row), mine = myDecision(row, review);
  for (const button of byId("review").querySelectorAll("[data-decide]")) {
    button.setAttribute("aria-pressed", button.dataset.decide === mine);
    button.disabled = button.dataset.decide === "accept" && !canBeAccepted(row);
  }
  const note = unique(review.notes.filter(isMine).map(({ value }) => value.trim())).join("; ");
  if (byId("note").value.trim() !== note) byId("note").value = note;
  byId("outcome").textContent = cell(row, "decision").textContent;
  byId("changed").textContent = describeChange(row, review);
  const lines = unique([...review.decisions, ...review.notes].map((entry) => describeEntry(entry, row)));
  byId("entries").replaceChildren(...lines.map((line) => html("li", {}, line)));
}

// Whether some of the open case's pictures are on the screen, or its verdict if it has none.
function isInView() {
  const { top, bottom } = byId(planeViews.length ? "planes" : "verdict").getBoundingClientRect();
  const visible = Math.min(bottom, innerHeight) - Math.max(top, byId("case").getBoundingClientRect().top, 0);
  return bottom > top && visible >= Math.min(bottom - top, innerHeight) / 3;
}

// A held key, the second half of a double click and a key that bounced would all decide a case that nobody has seen.
// So would a note that is typed outside its field.
// A case that is out of view is brought into view instead.
function hasBeenSeen(event) {
  if (event.repeat || event.detail > 1) return false;
  if (event.type === "keydown" && (event.shiftKey || event.timeStamp < typedAt + TYPING)) {
    typedAt = event.timeStamp;
    say("For a note, press N");
    return false;
  }
  if (openedByDecision.row === current && event.timeStamp < openedByDecision.at + GLANCE) return false;
  if (isInView()) return true;
  if (state.columns) go({ columns: "" });
  scrollToCase();
  openedByDecision = { row: current, at: performance.now() };
  return false;
}

// Deciding moves on to the next case. Taking a decision back stays.
function decide(decision, event) {
  const row = current;
  if (!row || (decision === "accept" && !canBeAccepted(row))) return;
  if (!hasBeenSeen(event) || !knowsReader() || row !== current) return;
  const following = neighbour(1), wasOpen = isUnread(row);
  addEntry(row, { reader, kind: "decision", value: decision, before: myDecision(row), made: Date.now() });
  say(`${row.dataset.case}: ${(shared.decisions[decision] ?? decision).toLowerCase()}`);
  showReviews();
  const next = decision === "undecided" ? row : nextToRead(row, following, wasOpen);
  keepingFocus(() => {
    isPaused = !next;
    go(next ? { case: next.dataset.case } : {});
  });
  if (current !== row) openedByDecision = { row: current, at: performance.now() };
}

// The reader's last decision on this page that has not been undone. An entry that undoes has no `before`.
function lastDecision() {
  const open = rows.flatMap((row) => {
    const stack = [];
    for (const entry of browserEntries(row).filter((entry) => isMine(entry) && entry.kind === "decision" && entry.mask === row.dataset.mask)) {
      if (entry.before) stack.push({ row, entry });
      else stack.pop();
    }
    return stack;
  });
  return open.toSorted((a, b) => a.entry.made - b.entry.made).at(-1);
}

// Undoing adds an entry with what the reader had said before, and opens that case.
function undo() {
  if (!knowsReader()) return;
  const last = lastDecision();
  if (!last) return say("Nothing to undo");
  const { row, entry } = last;
  addEntry(row, { reader, kind: "decision", value: entry.before });
  say(`Undone: ${row.dataset.case}`);
  keepingFocus(() => {
    showReviews();
    filterRows();
    go({ case: row.dataset.case, ...(row.hidden ? { search: "", only: "" } : {}) });
  });
  openedByDecision = { row: null, at: 0 };
}

const toEndOfNote = () => byId("note").setSelectionRange(byId("note").value.length, byId("note").value.length);

// Until the reader is known, the field cannot show their earlier note. What they have typed is then added to that.
function writeNote(typed) {
  const row = current;
  const earlier = !reader && askForReader() ? byId("note").value : "";
  if (reader) addEntry(row, { reader, kind: "note", value: earlier ? `${earlier} ${typed}` : typed });
  showReviews();
  if (current) showReview(current);
}

// A leftover is older than whatever its reader has said since, and so replaces none of that.
function claimLeftovers() {
  if (!knowsReader()) return;
  for (const row of rows.filter((row) => leftovers(row).length)) {
    for (const { mask, kind, value } of leftovers(row)) {
      const entry = { mask, reader, kind, value };
      const named = [...keptEntries(row).filter(({ replaces }) => replaces), ...browserEntries(row)];
      if (!named.some((other) => sameSubject(other, entry))) addEntry(row, { ...entry, before: "undecided", made: 0 });
    }
    remember(leftoverKey(row), { ...recall(leftoverKey(row)), claimed: true });
  }
  render();
}

// The file holds every reader's entries, so that nothing stays behind under another name. Its own name tells it from others.
function exportReview() {
  const readers = readersOf(rows.flatMap(browserEntries)), lines = readers.flatMap(csvRows);
  if (!lines.length) return say("Nothing to export");
  const text = `\ufeff${["case,decision,note,mask_id,reader,time,note_time", ...lines].join("\r\n")}\r\n`;
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  const who = [...readers.join("_").replace(/[^\p{L}\p{N}_]+/gu, "-")].slice(0, 40).join("");
  const localTime = new Date(Date.now() - 60_000 * new Date().getTimezoneOffset()).toISOString();
  html("a", { href, download: `decisions_${who}_${localTime.slice(0, 19).replace("T", "_").replaceAll(":", "")}.csv` }).click();
  for (const row of rows.filter((row) => browserEntries(row).length)) remember(exportedKey(row), latestOf(browserEntries(row)));
  say(`Exported ${counted(lines.length, "row")}`);
  render();
}

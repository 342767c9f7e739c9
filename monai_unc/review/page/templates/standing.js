// Where the reading stands: what is left to read, what the run has not been told, and what to do next.
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const code = (text) => html("code", {}, text);
const isDisputed = (row) => row.dataset.decision === "disputed";
const isUnread = (row) => row.dataset.decision === "undecided" && !hasUsableCorrection(row);
// A failed case has no mask to read.
const mustBeRead = (row) => row.dataset.flag !== "failed" && (needsReview(row) || Boolean(row.dataset.audit));
const stillToRead = (row) => mustBeRead(row) && isUnread(row);

// The case to open after deciding one, or null to pause. The keys do not run on past the cases that must be read.
// `following` was the next in the list, and `wasUnread` tells whether the case had no decision.
function nextToRead(row, following, wasUnread) {
  if (!mustBeRead(row)) return following ?? row;
  if (wasUnread && !rows.some(stillToRead)) return null;
  const leavesThem = !following || (state.sort === USUAL.sort && state.order === USUAL.order && !mustBeRead(following));
  return leavesThem ? (listed().find(stillToRead) ?? null) : following;
}

// What stands between the end of the reading and a release. Each step is a list of texts and elements.
function nextSteps() {
  const toCorrect = rows.filter((row) => (row.dataset.unusable ? row.dataset.decision !== "reject" : row.dataset.decision === "edit" && !reviewOf(row).isEarlier));
  const unread = rows.filter((row) => !needsReview(row) && isUnread(row));
  const isIn = (...states) => rows.some((row) => states.includes(row.dataset.sent));
  return [
    toCorrect.length && [`correct ${counted(toCorrect.length, "mask")}`],
    isIn("unexported") && ["press “Export CSV”"],
    isIn("unexported", "exported") && ["run ", code("monai-unc report OUT --decisions FILE")],
    unread.length && !shared.isBounded && [`to release the ${counted(unread.length, "unread mask")}, draw an audit with `, code("monai-unc report OUT --audit N"), " and read it"],
    ["run ", code("monai-unc release OUT -o FINAL")],
  ].filter(Boolean);
}

function showReading() {
  const required = rows.filter(mustBeRead), open = required.filter(isUnread).length, disputed = rows.filter(isDisputed).length;
  const decided = rows.filter((row) => row.dataset.decision !== "undecided").length - disputed;
  byId("decided").textContent = `${decided} of ${rows.length} decided`;
  byId("progress").hidden = !open;
  Object.assign(byId("progress"), { max: required.length || 1, value: required.filter((row) => !isUnread(row) && !isDisputed(row)).length });
  const left = [
    open && `Still to read: ${open} of ${required.length} flagged${rows.some((row) => row.dataset.audit) ? " or audited" : ""}.`,
    disputed && `Disputed: ${counted(disputed, "case")}, until a reader changes their decision.`,
  ].filter(Boolean);
  const summary = left.join(" ") || (required.length || !rows.some(isUnread) ? "The reading is done." : "No mask is flagged.");
  const steps = () => (left.length ? [] : nextSteps());
  const inLine = steps().flatMap((step, n) => [n ? "; then " : " Next, ", ...step]);
  byId("reading").replaceChildren(html("strong", {}, summary), ...(inLine.length && !isPaused ? [...inLine, "."] : []));
  byId("paused").textContent = summary;
  byId("steps").replaceChildren(...steps().map((step) => html("li", {}, ...step, ".")));
}

function showUnsent() {
  const unsent = rows.map(unsentEntries);
  rows.forEach((row, n) => (row.dataset.sent = unsent[n].some(({ isExported }) => !isExported) ? "unexported" : unsent[n].length ? "exported" : ""));
  const sentence = (kind, lead, isExported) => {
    const byCase = unsent.map((entries) => entries.filter((entry) => entry.isExported === isExported));
    const cases = (name) => counted(byCase.filter((entries) => entries.some((entry) => sameReader(entry.reader, name))).length, "case");
    const parts = readersOf(byCase.flat()).flatMap((name, n) => [`${n ? ", " : ""}${cases(name)} by `, html("bdi", {}, name)]);
    return parts.length ? html("span", { class: kind }, `${lead}: `, ...parts, ". ") : "";
  };
  byId("unsent").replaceChildren(sentence("unexported", "Not yet exported", false), sentence("exported", "Exported, but not yet in the run", true));
  byId("export").classList.toggle("due", rows.some((row) => row.dataset.sent === "unexported"));
}

function showStanding() {
  showUnsent();
  showReading();
  const names = reader ? [] : earlierReaders();
  byId("names").replaceChildren(names.length ? "Go on as" : "", ...names.map((name) => html("button", { "data-reader": name }, html("bdi", {}, name))));
}

// What is on show lives in the page's address, so that a link, a reload, Back and Forward all work.
const USUAL = { case: "", tab: "cases", search: "", only: "", sort: "rank", order: "ascending", columns: "", group: "" };
let state = fromAddress();
// The case that a link names is listed whatever the filter says, as another reader's decisions may filter it out.
let linkedCase = "";
// Deciding has come to the end of the cases that must be read, and no case is open until the reader asks for one.
let isPaused = false;

function fromAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  return Object.fromEntries(Object.entries(USUAL).map(([key, usual]) => [key, given.get(key) ?? usual]));
}

function writeAddress(how) {
  const hash = `#${new URLSearchParams(Object.entries(state).filter(([key, value]) => value !== USUAL[key]))}`;
  if (hash === location.hash) return;
  if (how === "push") history.pushState(null, "", hash);
  if (how === "replace") history.replaceState(null, "", hash);
}

// `how` is "push" for a step that Back undoes, "replace" for one that it skips, and "later" to leave the address.
function go(changes, how = "push") {
  if (["case", "search", "only"].some((key) => key in changes)) [linkedCase, isPaused] = ["", false];
  state = { ...state, ...changes };
  render();
  writeAddress(how);
}

function followAddress() {
  state = fromAddress();
  isPaused = false;
  linkedCase = state.case.normalize();
  go({}, "replace");
}

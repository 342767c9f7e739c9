// The small plots beside a case, and the cohort's by group.
const linear = (from, to, start, end) => (value) => start + ((value - from) / (to - from || 1)) * (end - start);
const label = (x, y, text, anchor = "middle") => svg("text", { x, y, "text-anchor": anchor }, text);
const rule = (x1, y1, x2, y2, kind) => svg("line", { x1, y1, x2, y2, class: kind });
const extent = (values) => [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];

// As `percent` in policy/wording.py.
const percent = (chance) => (chance < 0.01 ? "under 1%" : chance > 0.99 ? "over 99%" : `${Math.round(100 * chance)}%`);

function bandPlot(classes) {
  const x = linear(0, 1, 30, 262), y = linear(0, 1, 112, 8);
  const plot = svg("svg", { viewBox: "0 0 272 132", role: "img", "aria-label": "Probability against depth" });
  plot.append(svg("rect", { x: x(0), y: y(1), width: x(1) - x(0), height: y(0) - y(1), fill: "#11151b" }));
  for (const level of [0, 0.5, 1]) {
    plot.append(rule(x(0), y(level), x(1), y(level), "grid"), label(24, y(level) + 4, level, "end"));
  }
  plot.append(label(x(0), 128, "edge", "start"), label(x(0.5), 128, "depth in the mask"), label(x(1), 128, "core", "end"));
  for (const { depth, lower, upper, colour } of classes) {
    const points = (values) => values.map((value, n) => `${x(depth[n])},${y(value)}`);
    const outline = [...points(upper), ...points(lower).reverse()].join(" ");
    plot.append(svg("polygon", { points: outline, fill: colour, "fill-opacity": 0.25, stroke: colour }));
  }
  return plot;
}

function amongPlot(name, own) {
  const { values, threshold } = shared.among[name];
  const [title, meaning] = shared.scores[name];
  const x = linear(...extent([...values, own, threshold ?? own]), 8, 264);
  const plot = svg("svg", { viewBox: "0 0 272 46", role: "img", "aria-label": `${title} among the other cases` });
  for (const value of values) plot.append(rule(x(value), 14, x(value), 30, "other"));
  if (threshold !== null) {
    const at = x(threshold);
    plot.append(
      rule(at, 10, at, 35, "threshold"),
      label(Math.min(Math.max(at, 28), 244), 45, "threshold"),
    );
  }
  plot.append(svg("path", { d: `M${x(own)} 14l-6 -11h12zv16`, class: "own" }));
  const others = shared.calibrated ? "calibration cases" : "cases in this run";
  const place = `Higher than ${values.filter((value) => value < own).length} of ${values.length} ${others}.`;
  return html("div", {}, html("h3", {}, `${title} ${name === "risk" ? percent(own) : own.toFixed(3)}`), plot, html("p", { class: "faint" }, `${place} ${meaning}`));
}

// A dot for each case, in a row for each group, with a bar at the group's median.
function groupPlot({ title, bad, values, isRisk }, members) {
  const [low, high] = extent(values.filter((value) => value !== null)), x = linear(low, high, 8, 232);
  const strips = [...members].flatMap(([group, indices]) => {
    const known = indices.filter((index) => values[index] !== null), sorted = known.map((index) => values[index]).sort((a, b) => a - b);
    const median = (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
    const dot = (index, n) => svg("circle", { cx: x(values[index]), cy: 5 + ((n * 5) % 13), r: 2.5, class: rows[index].dataset.flag });
    const bar = known.length ? [rule(x(median), 1, x(median), 21, "median")] : [];
    const about = { viewBox: "0 0 240 22", role: "img", "aria-label": known.length ? `median ${median.toFixed(3)}` : "no value" };
    return [html("bdi", {}, group), svg("svg", about, rule(0, 22, 240, 22, "grid"), ...known.map(dot), ...bar)];
  });
  const end = (value) => (isRisk ? percent(value) : value.toFixed(2));
  const ends = [label(0, 12, end(low), "start"), label(120, 12, bad), label(240, 12, end(high), "end")];
  const axis = [html("span", {}), svg("svg", { viewBox: "0 0 240 16" }, ...ends)];
  return html("figure", {}, html("h3", {}, title), html("div", { class: "strips" }, ...strips, ...axis));
}

function showGroups(groups) {
  const names = [...new Set(groups)].sort(collator.compare);
  const members = new Map(names.map((name) => [name, groups.flatMap((group, index) => (group === name ? [index] : []))]));
  const counts = (indices) => {
    const count = (field, ...kinds) => indices.filter((index) => kinds.includes(rows[index].dataset[field])).length;
    const flagged = count("flag", "uncalibrated") ? "not known" : count("flag", "failed", "empty", "review");
    return [indices.length, flagged, count("decision", "reject", "edit", "disputed")];
  };
  const line = ([name, indices]) =>
    html("tr", {}, html("td", {}, html("bdi", {}, name)), ...counts(indices).map((n) => html("td", { class: "number" }, n)));
  byId("group-counts").replaceChildren(...[...members].map(line));
  byId("group-charts").replaceChildren(...shared.series.map((series) => groupPlot(series, members)));
}

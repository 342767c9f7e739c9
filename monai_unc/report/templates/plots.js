// The two small plots beside a case.
const linear = (from, to, start, end) => (value) => start + ((value - from) / (to - from || 1)) * (end - start);
const label = (x, y, text, anchor = "middle") => svg("text", { x, y, "text-anchor": anchor }, text);
const rule = (x1, y1, x2, y2, stroke, more = {}) => svg("line", { x1, y1, x2, y2, stroke, ...more });

function bandPlot(classes) {
  const x = linear(0, 1, 30, 262), y = linear(0, 1, 112, 8);
  const plot = svg("svg", { viewBox: "0 0 272 132", role: "img", "aria-label": "Probability against depth" });
  for (const level of [0, 0.5, 1]) {
    plot.append(rule(x(0), y(level), x(1), y(level), "#2d3643"), label(24, y(level) + 4, level, "end"));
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
  const all = [...values, own, threshold ?? own];
  const low = all.reduce((a, b) => Math.min(a, b)), high = all.reduce((a, b) => Math.max(a, b));
  const x = linear(low, high, 8, 264);
  const plot = svg("svg", { viewBox: "0 0 272 46", role: "img", "aria-label": `${title} among the other cases` });
  for (const value of values) plot.append(rule(x(value), 14, x(value), 30, "#8993a1", { opacity: 0.6 }));
  if (threshold !== null) {
    const at = x(threshold);
    plot.append(
      rule(at, 10, at, 35, "#ffb340", { "stroke-width": 2, "stroke-dasharray": "4 2" }),
      label(Math.min(Math.max(at, 28), 244), 45, "threshold"),
    );
  }
  plot.append(svg("path", { d: `M${x(own)} 14l-6 -11h12zv16`, fill: "#56b4e9", stroke: "#56b4e9", "stroke-width": 2 }));
  const others = shared.calibrated ? "calibration cases" : "cases in this run";
  const place = `Higher than ${values.filter((value) => value < own).length} of ${values.length} ${others}.`;
  return html("div", { title: meaning }, html("h3", {}, `${title} ${own.toFixed(3)}`), plot, html("p", { class: "faint" }, place));
}

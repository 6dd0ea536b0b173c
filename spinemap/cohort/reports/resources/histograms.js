// Draws the histograms of the filtered cases.

const BIN_COUNT = 16;
const MAX_DISCRETE_VALUE = 8; // integer columns with values up to this limit get one bar per value
const MAX_GRADE = 3; // the axis of a discrete column shows at least every Genant grade

const getSortedValues = (entries, columnIndex) =>
  new Float64Array(entries.map((entry) => getCellKey(entry, columnIndex)).filter((value) => value !== null)).sort();

// The bins of each plotted column span the whole cohort, so that filtering does not move the value axis.
const histogramAxes = columns.flatMap((column, columnIndex) => {
  const values = column.plotted ? getSortedValues(cases, columnIndex) : [];
  if (!values.length) return [];
  const isDiscrete = column.decimals === 0 && values[0] >= 0 && values.at(-1) <= MAX_DISCRETE_VALUE;
  const [low, high] = isDiscrete ? [0, Math.max(values.at(-1), MAX_GRADE)] : [values[0], values.at(-1)];
  const [binCount, binWidth] = isDiscrete ? [high + 1, 1] : [BIN_COUNT, (high - low) / BIN_COUNT];
  return [{ column, columnIndex, isDiscrete, low, high, binCount: binWidth ? binCount : 1, binWidth }];
});

function renderHistograms(entries) {
  const includedEntries = entries.filter((entry) => entry.status !== "excluded");
  getElement("#plots").replaceChildren(...histogramAxes.map((axis) => createHistogram(axis, includedEntries)));
}

function createHistogram({ column, columnIndex, isDiscrete, low, high, binCount, binWidth }, entries) {
  const values = getSortedValues(entries, columnIndex);
  const counts = new Array(binCount).fill(0);
  for (const value of values) counts[Math.min(Math.floor((value - low) / (binWidth || 1)), binCount - 1)] += 1;
  const maxCount = Math.max(...counts, 1);
  const bars = counts.map((count, bin) => {
    const [from, to] = [bin, bin + 1].map((edge) => formatValue(low + edge * binWidth, column));
    const bar = createElement("div", { title: `${isDiscrete ? from : `${from} to ${to}`}: ${formatCaseCount(count)}` });
    bar.style.height = count ? `max(${(100 * count) / maxCount}%, 2px)` : "0";
    return bar;
  });
  const median = (values[(values.length - 1) >> 1] + values[values.length >> 1]) / 2;
  const sampleSize = `n = ${values.length} of ${entries.length}`;
  const summary = values.length ? `median ${+median.toFixed(column.decimals + 1)}, ${sampleSize}` : sampleSize;
  const valueTicks = (isDiscrete ? [...counts.keys()] : [low, high]).map((tick) => formatValue(tick, column));
  const createAxis = (properties, ticks) =>
    createElement("div", properties, ...ticks.map((tick) => createElement("span", {}, tick)));
  return createElement(
    "figure",
    {},
    createElement("figcaption", { title: column.definition }, column.title, createElement("small", {}, summary)),
    createAxis({ className: "count-axis", title: "Number of cases" }, [maxCount, 0]),
    createElement("div", { className: "bars" }, ...bars),
    createAxis({ className: isDiscrete ? "value-axis discrete" : "value-axis" }, valueTicks),
  );
}

// The table of cases with its filters, sorting and keyboard navigation.

const ROWS_PER_PAGE = 50; // laying out thousands of rows would take seconds

const collator = new Intl.Collator(undefined, { numeric: true });
const tableBody = getElement("tbody");
const findingTags = [...new Set(cases.flatMap((entry) => entry.tags))].sort();
const qualityTags = [...new Set(cases.flatMap((entry) => entry.quality_tags))].sort();
const presentStatuses = statuses.filter((status) => cases.some((entry) => entry.status === status));
const hasTag = (entry, tag) => entry.tags.includes(tag) || entry.quality_tags.includes(tag);
// The history entry stores the filters and the sort order by name, because a reloaded report may have other columns.
const savedState = history.state ?? { chips: [], queries: [], sortColumn: null, sortDirection: 1 };
const sortOrder = {
  columnIndex: columns.findIndex((column) => column.name === savedState.sortColumn),
  direction: savedState.sortDirection,
};
const chips = new Map([...presentStatuses, ...findingTags, ...qualityTags].map((name) => [name, createChip(name)]));
const filterInputs = columns.map(createFilterInput);
const headerCells = columns.map(createHeaderCell);
let visibleCases = [];

function createChip(name) {
  const count = cases.filter((entry) => entry.status === name || hasTag(entry, name)).length;
  const button = createElement("button", { className: findingTags.includes(name) ? "found" : "" }, `${name}: ${count}`);
  button.setAttribute("aria-pressed", savedState.chips.includes(name));
  button.onclick = () => {
    button.setAttribute("aria-pressed", button.getAttribute("aria-pressed") !== "true");
    renderPage();
  };
  return button;
}

function createFilterInput(column) {
  return createElement("input", {
    value: new Map(savedState.queries).get(column.name) ?? "",
    placeholder: isNumeric(column) ? "<5, 1..3" : "filter",
    ariaLabel: `Filter ${column.title}`,
    autocomplete: "off", // prevents the browser from restoring the text without applying it
    size: 1,
    oninput: renderPage,
  });
}

function createHeaderCell(column, columnIndex) {
  const sortButton = createElement("button", { title: column.definition }, column.title);
  sortButton.onclick = () => {
    sortOrder.direction = sortOrder.columnIndex === columnIndex ? -sortOrder.direction : 1;
    sortOrder.columnIndex = columnIndex;
    renderPage();
  };
  const className = isNumeric(column) ? "number" : "";
  return createElement("th", { scope: "col", className }, sortButton, filterInputs[columnIndex]);
}

// By default, sort by review priority and then by descending number of findings. In a column, empty cells sort last.
function compareCases(first, second) {
  const { columnIndex, direction } = sortOrder;
  if (columnIndex < 0) {
    return statuses.indexOf(first.status) - statuses.indexOf(second.status) || second.tags.length - first.tags.length;
  }
  const [a, b] = [getCellKey(first, columnIndex), getCellKey(second, columnIndex)];
  if (isEmpty(a) || isEmpty(b)) return isEmpty(a) - isEmpty(b);
  return direction * (isNumeric(columns[columnIndex]) ? a - b : collator.compare(a, b));
}

// Return a predicate on cases for each valid column filter, and mark the invalid ones.
function parseColumnFilters() {
  const errors = [];
  const predicates = filterInputs.flatMap((input, columnIndex) => {
    const column = columns[columnIndex];
    const predicate = parseFilter(input.value, columnIndex);
    input.setAttribute("aria-invalid", !predicate);
    if (predicate) return input.value ? [(entry) => predicate(getCellKey(entry, columnIndex))] : [];
    const advice = isNumeric(column) ? "Use 2, <110, !=0, 10..20 or >100 <200." : "This column takes text only.";
    errors.push(`The filter of ${column.title} is not applied. ${advice}`);
    return [];
  });
  getElement("#filter-error").textContent = errors.join(" ");
  return predicates;
}

function renderPage() {
  const activeChips = [...chips.keys()].filter((name) => chips.get(name).getAttribute("aria-pressed") === "true");
  const activeStatuses = activeChips.filter((name) => statuses.includes(name));
  const predicates = [
    (entry) => !activeStatuses.length || activeStatuses.includes(entry.status),
    ...activeChips.filter((name) => !statuses.includes(name)).map((tag) => (entry) => hasTag(entry, tag)),
    ...parseColumnFilters(),
  ];
  visibleCases = cases.filter((entry) => predicates.every((predicate) => predicate(entry))).sort(compareCases);
  const sortName = sortOrder.direction > 0 ? "ascending" : "descending";
  headerCells.forEach((cell, index) => cell.setAttribute("aria-sort", index === sortOrder.columnIndex ? sortName : "none"));
  getElement("#count").textContent = `${visibleCases.length} of ${formatCaseCount(cases.length)}.`;
  getElement("#clear").disabled = !activeChips.length && filterInputs.every((input) => !input.value);
  renderHistograms(visibleCases);
  tableBody.replaceChildren();
  appendRows();
  getElement("main").scrollTop = 0;
  const queries = filterInputs.map((input, columnIndex) => [columns[columnIndex].name, input.value]);
  const sortColumn = columns[sortOrder.columnIndex]?.name;
  history.replaceState({ chips: activeChips, queries, sortColumn, sortDirection: sortOrder.direction }, "");
}

function clearFilters() {
  for (const input of filterInputs) input.value = "";
  for (const chip of chips.values()) chip.setAttribute("aria-pressed", false);
  renderPage();
  focusCase(0); // the button is disabled, and cannot keep the focus
}

function appendRows() {
  const start = tableBody.rows.length;
  const entries = visibleCases.slice(start, start + ROWS_PER_PAGE);
  tableBody.append(...entries.map((entry, offset) => createRow(entry, start + offset)));
  getElement("#more").hidden = tableBody.rows.length === visibleCases.length;
}

function createRow(entry, caseIndex) {
  const cells = columns.map((column, columnIndex) => createCell(entry, column, columnIndex));
  const row = createElement("tr", { onclick: () => openPreview(visibleCases, caseIndex) }, ...cells);
  row.dataset.status = entry.status;
  return row;
}

function createCell(entry, column, columnIndex) {
  const text = formatValue(entry.cells[columnIndex], column);
  const cell = createElement("td", { className: isNumeric(column) ? "number" : "" });
  cell.dataset.column = column.name;
  if (columnIndex === 0 || (column.wraps && text)) {
    cell.append(createElement(columnIndex ? "div" : "button", { title: text }, text));
  } else if (text) {
    cell.append(text);
  }
  if (Object.hasOwn(entry.uncertainties, column.name)) {
    cell.append(createElement("small", {}, ` ± ${formatValue(entry.uncertainties[column.name], column)}`));
  }
  if (Object.hasOwn(entry.withheld, column.name)) cell.title = `Withheld: ${entry.withheld[column.name]}`;
  if (entry.flagged.includes(column.name)) cell.classList.add("flagged");
  return cell;
}

function focusCase(caseIndex) {
  if (!visibleCases[caseIndex]) return;
  while (tableBody.rows.length <= caseIndex) appendRows();
  const main = getElement("main");
  const { scrollLeft } = main;
  const row = tableBody.rows[caseIndex];
  row.querySelector("button").focus({ preventScroll: true });
  row.scrollIntoView({ block: "nearest" });
  main.scrollLeft = scrollLeft;
}

// Move between rows with the up and down arrows. Outside the rows, the down arrow moves to the first case.
function handleTableKey(event) {
  const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  const row = event.target.closest("tbody tr");
  if (!step || dialog.open || hasModifier(event) || (!row && step < 0)) return;
  event.preventDefault();
  focusCase(row ? row.sectionRowIndex + step : 0);
}

getElement("#files").append(...files.map((name) => createElement("a", { href: encodeURIComponent(name) }, name)));
getElement("#statuses").prepend(...presentStatuses.map((status) => chips.get(status)));
getElement("#tags").append(...[...findingTags, ...qualityTags].map((tag) => chips.get(tag)));
getElement("#endpoints").textContent = endpoints.length ? `Endpoints for review: ${endpoints.join("; ")}` : "";
getElement("#legend").hidden = cases.every((entry) => !entry.flagged.length);
getElement("thead").append(createElement("tr", {}, ...headerCells));
getElement("#skip").onclick = () => focusCase(0);
getElement("#more").onclick = () => focusCase(tableBody.rows.length);
getElement("#clear").onclick = clearFilters;
dialog.onclose = () => focusCase(preview.caseIndex);
document.addEventListener("keydown", handleTableKey);
renderPage();

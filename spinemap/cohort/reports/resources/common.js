// The report's data, and helpers for the other scripts. html_report.py concatenates the scripts into one element.
// User-supplied text is inserted only as text nodes, never as HTML.
"use strict";

const getElement = (selector) => document.querySelector(selector);
const { columns, cases, statuses, endpoints, files } = JSON.parse(getElement("#data").textContent);

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const isNumeric = (column) => column.decimals !== null;
const isEmpty = (value) => value === null || value === "";
const formatCaseCount = (count) => `${count} ${count === 1 ? "case" : "cases"}`;
const formatValue = (value, column) => (typeof value === "number" ? value.toFixed(column.decimals) : (value ?? ""));
const getCellText = (entry, name) => entry.cells[columns.findIndex((column) => column.name === name)] ?? "";

// Return the value by which a cell is filtered, sorted and plotted. It may differ from the displayed text.
function getCellKey(entry, columnIndex) {
  const { name } = columns[columnIndex];
  return Object.hasOwn(entry.keys, name) ? entry.keys[name] : entry.cells[columnIndex];
}

// Parses the column filters. Each parser returns a predicate on cell keys, or null if the query is invalid.

const NUMBER = String.raw`[-+]?(?:\d+(?:\.\d+)?|\.\d+)`;
const COMPARISON_PATTERN = new RegExp(`^(<=|>=|!=|<|>|=)?(${NUMBER})$`);
const RANGE_PATTERN = new RegExp(String.raw`^(${NUMBER})?\.\.(${NUMBER})?$|^(${NUMBER})-(${NUMBER})$`);
// 1,000 may have a thousands separator or a decimal comma, and 1...5 may end at 5 or at 0.5.
const AMBIGUOUS_NUMBER_PATTERN = /[1-9]\d*,\d{3}|\.{3}/;
const LEVEL_PATTERN = /\b[ctls](?:1[0-3]|[1-9])\b/g;
const OPERATOR_ALIASES = { "≥": ">=", "=>": ">=", "≤": "<=", "=<": "<=", "≠": "!=", "<>": "!=", "==": "=" };
const COMPARISONS = {
  "<": (value, operand) => value < operand,
  "<=": (value, operand) => value <= operand,
  ">": (value, operand) => value > operand,
  ">=": (value, operand) => value >= operand,
  "=": (value, operand) => value === operand,
  "!=": (value, operand) => value !== operand,
};

function parseFilter(query, columnIndex) {
  const text = query.trim().toLowerCase();
  if (!text) return () => true;
  return isNumeric(columns[columnIndex]) ? parseNumberFilter(text) : parseTextFilter(text, columnIndex);
}

// Parse space-separated conditions, all of which must hold. An empty cell is unknown, and matches no condition.
function parseNumberFilter(text) {
  if (AMBIGUOUS_NUMBER_PATTERN.test(text)) return null;
  const terms = text
    .replace(/[≥≤≠]|=>|=<|<>|==/g, (alias) => OPERATOR_ALIASES[alias])
    .replace(/[−–]/g, "-")
    .replace(/,(?=\d)/g, ".")
    .replace(/\s*(\.\.)\s*|\s+(-)\s+/g, "$1$2")
    .replace(/([<>!]=?|=)\s*/g, " $1")
    .trim()
    .split(/\s*(?:[,&]|\band\b)\s*|\s+/);
  // In `1 2`, the user may mean a range or alternatives.
  if (terms.length > 1 && terms.some((term) => /^=?[-+]?[\d.]+$/.test(term) && !term.includes(".."))) return null;
  const predicates = terms.map(parseCondition);
  if (predicates.includes(null)) return null;
  return (value) => value !== null && predicates.every((predicate) => predicate(value));
}

function parseCondition(term) {
  const comparison = term.match(COMPARISON_PATTERN);
  if (comparison) return (value) => COMPARISONS[comparison[1] ?? "="](value, Number(comparison[2]));
  const range = term.match(RANGE_PATTERN);
  if (!range || term === "..") return null;
  const [low, high] = [Number(range[1] ?? range[3] ?? -Infinity), Number(range[2] ?? range[4] ?? Infinity)];
  return low <= high ? (value) => value >= low && value <= high : null;
}

// Parse a substring. A level must match whole (T1 is not T12), and so must a category (male is not female).
function parseTextFilter(text, columnIndex) {
  const { matching } = columns[columnIndex];
  const normalizeKey = (key) => (key ?? "").toLowerCase();
  const hasMatch = (predicate) => cases.some((entry) => predicate(getCellKey(entry, columnIndex)));
  const isEqual = (key) => normalizeKey(key) === text;
  if (matching === "category" && hasMatch(isEqual)) return isEqual;
  const escapedText = text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  const source = matching === "name" ? escapedText : escapedText.replace(LEVEL_PATTERN, "(?<![a-z\\d])$&(?!\\d)");
  const pattern = new RegExp(source);
  const containsText = (key) => pattern.test(normalizeKey(key));
  const isCondition = /^[<>=!≥≤≠]|\.\./.test(text);
  return isCondition && !hasMatch(containsText) ? null : containsText;
}

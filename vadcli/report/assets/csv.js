"use strict";
// Formats and parses CSV, including spreadsheet dialects. A row maps column names to strings.

const FORMULA_PATTERN = /^'*\s*[=+\-@]/;

function formatCsv(leadingColumns, rows) {
  const columns = [...new Set([...leadingColumns, ...rows.flatMap(Object.keys)])];
  const formatCell = (text) => {
    const escaped = FORMULA_PATTERN.test(text) ? `'${text}` : text;
    return /[",;\r\n]/.test(escaped) ? `"${escaped.replaceAll('"', '""')}"` : escaped;
  };
  const lines = [columns, ...rows.map((row) => columns.map((column) => row[column] ?? ""))];
  return lines.map((line) => `${line.map(formatCell)}\n`).join("");
}

// Returns the rows below the first line that contains `keyColumn`, or null if no line does.
function parseCsv(text, keyColumn) {
  const normalizeHeader = (header) => header.toLowerCase().replace(/^verdicts?\b.*/, "verdict").replace(/\W+/g, "_");
  for (const delimiter of ",;\t|") {
    const lines = splitCsv(text, delimiter);
    const headerIndex = lines.findIndex((line) => line.length > 1 && line.map(normalizeHeader).includes(keyColumn));
    if (headerIndex < 0) continue;
    const columns = lines[headerIndex].map(normalizeHeader);
    const toRow = (line) =>
      Object.fromEntries(columns.map((column, index) => [column, line[index] ?? ""]).filter(([column]) => column));
    return lines.slice(headerIndex + 1).filter((line) => line.some(Boolean)).map(toRow);
  }
  return null;
}

function splitCsv(text, delimiter) {
  const cellPattern = new RegExp(`(?: *"((?:[^"]|"")*)" *|([^${delimiter}\\r\\n]*))([${delimiter}]|\\r\\n?|\\n|$)`, "g");
  const lines = [[]];
  for (const [, quoted, unquoted, terminator] of text.matchAll(cellPattern)) {
    const cell = (quoted?.replaceAll('""', '"') ?? unquoted).trim();
    lines.at(-1).push(cell.startsWith("'") && FORMULA_PATTERN.test(cell) ? cell.slice(1) : cell);
    if (terminator !== delimiter) lines.push([]);
  }
  return lines;
}

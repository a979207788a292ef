"use strict";
// An annotation is a row of review.csv. Each has its own localStorage key, so that tabs do not
// overwrite each other's. They are matched to events by the rules of evaluation/annotation_matching.py.

const FRAME_DURATION_S = 0.1;
const VERDICT_PATTERNS = { real: /^(1|true|yes|real|anomalous|anomaly|abnormal)$/i, false: /^(0|false|no|normal)$/i, "": /^$/ };
// Users' browsers hold verdicts under these keys, so their format must not change.
const ANNOTATION_KEY_PREFIX = `vad ${content.storageId} mark `, SAVE_TIME_KEY = `vad ${content.storageId} saved`;
const fallbackStorage = new Map(); // The items that localStorage rejected.
let unmatchedAnnotations = [];

const { sources } = content;
const normalizeName = (name) => name.normalize().replaceAll("\\", "/").toLowerCase();
for (const event of events) event.segments = [];
for (const source of sources) {
  source.aliases = source.names.map(normalizeName).flatMap((name) => [name, name.replace(/\.[^./]*$/, "")]);
  for (const segment of source.segments) {
    segment.source = source;
    events[segment.rank]?.segments.push(segment);
  }
}

// Storage

function getStoredItems() {
  try {
    return new Map([...Object.entries(localStorage), ...fallbackStorage]);
  } catch {
    return fallbackStorage;
  }
}

function storeItem(key, value) {
  try {
    localStorage.setItem(key, value);
    fallbackStorage.delete(key);
  } catch {
    fallbackStorage.set(key, value);
  }
}

function removeItem(key) {
  if (!fallbackStorage.delete(key) && getStoredItems().has(key)) localStorage.removeItem(key);
}

function getStoredAnnotations() {
  const items = [...getStoredItems()].filter(([key]) => key.startsWith(ANNOTATION_KEY_PREFIX));
  return items.map(([, json]) => parseAnnotation(JSON.parse(json)));
}

const getStorageKey = ({ row, frameRange, timeRange, box }) =>
  ANNOTATION_KEY_PREFIX + JSON.stringify([row.footage || row.clip, frameRange ?? timeRange, box]);
const storeAnnotation = (annotation) => storeItem(getStorageKey(annotation), JSON.stringify(annotation.row));

function parseAnnotation(row) {
  const parseNumber = (cell) => (cell || "?").replace(",", ".").split(":").reduce((sum, field) => 60 * sum + Number(field), 0);
  const parseColumns = (...columns) =>
    (columns.some((column) => row[column]) ? columns.map((column) => parseNumber(row[column])) : null);
  return {
    row,
    verdict: Object.keys(VERDICT_PATTERNS).find((verdict) => VERDICT_PATTERNS[verdict].test(row.verdict)),
    frameRange: parseColumns("start_frame", "end_frame"),
    timeRange: parseColumns("start_s", "end_s"),
    box: parseColumns("x", "y", "width", "height"),
    isIsolated: row.alone === "1",
    timestamp: Date.parse(row.marked),
  };
}

function createRow(segment, verdict, timestamp) {
  const { source, frameRange, timeRange, reason, box } = segment;
  const isIsolated = source.segments.every((other) => other === segment || areDisjoint(other, segment));
  const values = [
    source.names[0], ...frameRange, ...timeRange, verdict, source.ids[0], reason, ...box, +isIsolated, new Date(timestamp).toISOString(),
  ];
  const row = Object.fromEntries(content.annotationColumns.map((column, index) => [column, String(values[index])]));
  return verdict ? row : { ...row, label: "0" }; // Without the label, vad eval would read an anomaly.
}

// Matching

function areDisjoint(a, b) {
  const [first, second] = a.frameRange ? [a.frameRange, b.frameRange] : [a.timeRange, b.timeRange];
  return Boolean(first && second && (first[1] < second[0] || second[1] < first[0]));
}

const computeArea = ([, , width, height]) => width * height;

function computeIntersectionArea([x, y, width, height], [x2, y2, width2, height2]) {
  const computeOverlap = (a, aLength, b, bLength) => Math.max(Math.min(a + aLength, b + bLength) - Math.max(a, b), 0);
  return computeOverlap(x, width, x2, width2) * computeOverlap(y, height, y2, height2);
}

function computeMatchScore(annotation, segment, requireExact) {
  const [annotatedRange, eventRange, frameLength] = annotation.frameRange
    ? [annotation.frameRange, segment.frameRange, 1]
    : [annotation.timeRange, segment.timeRange, FRAME_DURATION_S];
  if (!annotatedRange) return 0;
  const overlap = Math.min(annotatedRange[1], eventRange[1]) - Math.max(annotatedRange[0], eventRange[0]) + frameLength;
  const [annotatedLength, eventLength] = [annotatedRange, eventRange].map(([start, end]) => end - start + frameLength);
  if (overlap < Math.min(annotatedLength, eventLength) / 2) return 0;
  if (requireExact && `${annotatedRange}` !== `${eventRange}`) return 0;
  const temporalIou = overlap / (annotatedLength + eventLength - overlap);
  if (!annotation.box) return temporalIou;
  const intersectionArea = computeIntersectionArea(annotation.box, segment.box);
  const [annotatedArea, eventArea] = [annotation.box, segment.box].map(computeArea);
  if (intersectionArea > (annotation.isIsolated ? 0 : Math.min(annotatedArea, eventArea) / 2)) {
    return 1 + intersectionArea / (annotatedArea + eventArea - intersectionArea) + temporalIou;
  }
  const isSameObject = annotation.isIsolated && annotation.row.reason === segment.reason;
  const dismissesUnreviewed = annotation.verdict !== "real" && overlap < eventLength / 2;
  return isSameObject && !dismissesUnreviewed ? temporalIou : 0;
}

function findMatchingSegments(annotation) {
  const videoId = annotation.row.footage?.toLowerCase(), name = normalizeName(annotation.row.clip);
  const candidates = videoId ? sources.filter((source) => source.ids.includes(videoId)) : sources;
  const nameMatches = candidates.filter((source) => source.aliases.includes(name));
  const source = nameMatches.length === 1 ? nameMatches[0] : videoId && candidates[0];
  const scores = (source?.segments ?? []).map((segment) =>
    [segment, computeMatchScore(annotation, segment, source.wasReplaced && !videoId)]);
  const selected = [];
  for (const [segment, score] of scores.sort((a, b) => b[1] - a[1])) {
    if (score && selected.every((other) => areDisjoint(other, segment))) selected.push(segment);
  }
  return selected;
}

function supersedes(annotation, previous, segment) {
  const isCurrent = `${[annotation.frameRange, annotation.box]}` === `${[segment.frameRange, segment.box]}`;
  const isSameObject = annotation.isIsolated || !(annotation.box && previous.box) || `${annotation.box}` === `${previous.box}`;
  return !areDisjoint(previous, annotation) && (isCurrent || isSameObject);
}

function combineVerdicts(annotations) {
  return ["real", "false"].find((verdict) => annotations.some((annotation) => annotation.verdict === verdict)) ?? "";
}

// Sets `annotations` on each segment, `verdict` on each event, and `unmatchedAnnotations`.
function matchAnnotations() {
  const unmatchedByKey = new Map();
  for (const source of sources) for (const segment of source.segments) segment.annotations = [];
  const annotations = [...getStoredAnnotations(), ...content.savedAnnotations.map(parseAnnotation)];
  for (const annotation of annotations.sort((a, b) => a.timestamp - b.timestamp)) {
    const segments = findMatchingSegments(annotation);
    for (const segment of segments) {
      segment.annotations = [...segment.annotations.filter((previous) => !supersedes(annotation, previous, segment)), annotation];
    }
    if (!segments.length) unmatchedByKey.set(getStorageKey(annotation), annotation);
  }
  unmatchedAnnotations = [...unmatchedByKey.values()];
  for (const event of events) event.verdict = combineVerdicts(event.segments.flatMap((segment) => segment.annotations));
}

// Editing, export and import

function setVerdict(event, verdict) {
  for (const segment of event.segments) {
    // The new annotation must be the latest, even if another machine's clock was ahead.
    const timestamp = Math.max(Date.now(), ...segment.annotations.map((annotation) => annotation.timestamp + 1));
    for (const previous of segment.annotations) {
      if (findMatchingSegments(previous).length === 1) removeItem(getStorageKey(previous));
    }
    storeAnnotation(parseAnnotation({ ...segment.annotations.at(-1)?.row, label: "", ...createRow(segment, verdict, timestamp) }));
  }
}

function hasUnsavedAnnotations() {
  const saveTime = Number(getStoredItems().get(SAVE_TIME_KEY) ?? 0);
  const savedTimestamps = new Set(content.savedAnnotations.map((row) => Date.parse(row.marked)));
  return getStoredAnnotations().some(({ timestamp }) => timestamp > saveTime && !savedTimestamps.has(timestamp));
}

// Returns review.csv and records the save time. Each row gets its event's current range and box,
// unless events with conflicting verdicts have merged: their rows are exported unchanged.
function exportAnnotations() {
  const getRows = (segment) => {
    const { annotations } = segment, latest = annotations.at(-1);
    if (!latest?.verdict || annotations.some(({ verdict }) => verdict !== latest.verdict)) return annotations.map(({ row }) => row);
    return [{ ...latest.row, ...createRow(segment, latest.verdict, latest.timestamp) }];
  };
  const rows = new Set([...sources.flatMap((source) => source.segments).flatMap(getRows), ...unmatchedAnnotations.map(({ row }) => row)]);
  storeItem(SAVE_TIME_KEY, String(Math.max(Date.now(), ...getStoredAnnotations().map(({ timestamp }) => timestamp))));
  const dropEmptyCells = (row) => Object.fromEntries(Object.entries(row).filter(([, cell]) => cell));
  return formatCsv(content.annotationColumns, [...rows].map(dropEmptyCells));
}

// Stores and returns the annotations of the CSV `text`. Throws before storing any if a row is invalid.
function importAnnotations(text, fileTimestamp) {
  const rows = parseCsv(text, "clip");
  const hasColumns = (...columns) => rows.every((row) => columns.every((column) => column in row));
  if (!rows || !hasColumns("verdict") || !(hasColumns("start_frame", "end_frame") || hasColumns("start_s", "end_s"))) {
    throw new Error("it needs the columns clip,start_frame,end_frame,verdict");
  }
  const annotations = rows.map((row, index) => {
    const annotation = parseAnnotation(row), { verdict, frameRange, timeRange, box } = annotation;
    const hasValidRanges = [frameRange, timeRange].filter(Boolean).every(([start, end]) => start <= end)
      && (frameRange ?? []).every(Number.isInteger);
    if (verdict === undefined) throw new Error(`the verdict of row ${index + 1} must be real, false or empty`);
    if (!row.clip || !hasValidRanges || box?.some(isNaN)) throw new Error(`row ${index + 1} has an invalid clip, range or box`);
    // A row without a verdict or a timestamp supersedes nothing. An edited row supersedes its original.
    const timestamp = isNaN(annotation.timestamp) ? (verdict ? fileTimestamp : 0) : annotation.timestamp;
    const wasEdited = content.savedAnnotations.some((saved) => Date.parse(saved.marked) === timestamp && saved.verdict !== verdict);
    const [start_s = "", end_s = ""] = timeRange?.map(String) ?? [];
    return parseAnnotation({ ...row, start_s, end_s, verdict, marked: new Date(timestamp + wasEdited).toISOString() });
  });
  const storedTimestamps = new Map(getStoredAnnotations().map((annotation) => [getStorageKey(annotation), annotation.timestamp]));
  for (const annotation of annotations) {
    if (!(storedTimestamps.get(getStorageKey(annotation)) > annotation.timestamp)) storeAnnotation(annotation);
  }
  return annotations;
}

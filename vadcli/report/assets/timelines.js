"use strict";
// One timeline for each camera and day, and the list of coverage gaps.

const TICK_INTERVALS_S = [1, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 10800, 21600, 43200];
const MAX_LISTED_GAPS = 500;
const { timelines } = content;

// `start` and `end` are positions on the gap's time axis, or null if unknown.
const gaps = [
  ...content.gaps.map((gap) => ({ ...gap, axisKey: getAxisKey(gap.camera, false) })),
  ...clips.filter((clip) => clip.isUntimed).flatMap((clip) => (clip.gaps ?? []).map(([start, end, cause]) =>
    ({ camera: clip.camera, axisKey: clip.axisKey, clip, start: clip.start + start, end: clip.start + end, cause }))),
];
const gapsByAxis = Map.groupBy(gaps, (gap) => gap.axisKey);
const isBounded = (gap) => gap.start !== null && gap.end !== null;

for (const timeline of timelines) {
  const axisKey = (timeline.axisKey = getAxisKey(timeline.camera, !timeline.day));
  const selectOverlapping = (itemsByAxis, getRange) => (itemsByAxis.get(axisKey) ?? []).filter((item) => {
    const [start, end] = getRange(item);
    return start !== null && start <= timeline.end && timeline.start <= end;
  });
  timeline.clips = selectOverlapping(clipsByAxis, ({ axisRange }) => [axisRange[0] + 1e-3, axisRange[1] - 1e-3]);
  timeline.events = selectOverlapping(eventsByAxis, ({ clip, start, end }) => [clip.start + start, clip.start + end]);
  for (const event of timeline.events) event.days.push(timeline.day);
  timeline.gaps = selectOverlapping(gapsByAxis, ({ start, end }) => [start ?? end, end ?? start]);
}

// Returns the duration of the union of `axisGaps`, optionally clipped to a range.
function computeGapDuration(axisGaps, { start: coveredUntil = -Infinity, end: rangeEnd = Infinity } = {}) {
  let duration = 0;
  for (const { start, end } of axisGaps.filter(isBounded).sort((a, b) => a.start - b.start)) {
    duration += Math.max(Math.min(end, rangeEnd) - Math.max(start, coveredUntil), 0);
    coveredUntil = Math.max(coveredUntil, end);
  }
  return duration;
}

function formatGap(gap) {
  const { clip, start, end, cause } = gap;
  if (!isBounded(gap)) {
    return joinFields(start !== null ? `from ${formatDateTime(start)}` : end !== null && `until ${formatDateTime(end)}`, cause);
  }
  const [startText, endText] = [start, end].map((time) => (clip ? formatTimecode(time - clip.start) : formatDateTime(time)));
  const isSameDay = !clip && formatDate(start) === formatDate(end);
  return joinFields(clip?.name, `${startText} – ${isSameDay ? formatTimeOfDay(end) : endText}`, formatDuration(end - start), cause);
}

// Returns the nearest event within `tolerance` seconds of `time`, else the gap, else the clip at `time`.
function findItemAt(timeline, time, tolerance) {
  const getDistance = (start, end) => Math.max(start - time, time - end, 0);
  const getEventDistance = ({ clip, start, activeDuration }) => getDistance(clip.start + start, clip.start + start + activeDuration);
  const [event] = timeline.events
    .filter((candidate) => getEventDistance(candidate) <= tolerance)
    .sort((a, b) => getEventDistance(a) - getEventDistance(b) || a.isPersistent - b.isPersistent);
  const gap = timeline.gaps.find(({ start, end }) => getDistance(start ?? end, end ?? start) <= tolerance / 2);
  const clip = timeline.clips.find(({ axisRange }) => !getDistance(...axisRange));
  return event ? { event } : gap ? { gap } : { clip };
}

function createTimelineRow(timeline) {
  const canvas = Object.assign(createElement("canvas", "timeline"), { timeline });
  const hitTest = (mouseEvent) => {
    const secondsPerPixel = (timeline.end - timeline.start) / canvas.clientWidth;
    const time = timeline.start + mouseEvent.offsetX * secondsPerPixel;
    return { time, ...findItemAt(timeline, time, 5 * secondsPerPixel) };
  };
  canvas.onmousemove = (mouseEvent) => {
    const { time, event, gap, clip } = hitTest(mouseEvent);
    canvas.title = gap ? formatGap(gap) : event
      ? joinFields(formatClipTime(event.clip, event.start), event.reason)
      : joinFields(clip && formatClipTime(clip, time - clip.start), clip?.name);
  };
  canvas.onclick = (mouseEvent) => {
    const { time, event, gap, clip } = hitTest(mouseEvent);
    if (event) openEvent(event);
    else if (clip) playOverlayAt(clip, time - clip.start);
    else showPlaceholder("not scored", timeline.camera, `Not scored: ${gap ? formatGap(gap) : "no video in this report"}.`);
    scrollToViewer();
  };
  const eventCount = timeline.events.filter((event) => event.isEvent).length, gapDuration = computeGapDuration(timeline.gaps, timeline);
  const coverageWarning = !timeline.clips.length ? "no video"
    : gapDuration ? `${formatDuration(gapDuration)} missing`
    : timeline.gaps.every(isBounded) ? "" : "incomplete";
  const header = createElement("span", "timeline-header",
    createElement("span", "name", timeline.camera),
    createElement("span", "detail",
      timeline.clips.length ? `${formatCount(eventCount, "event")} ` : "", createElement("span", "warning", coverageWarning)));
  timeline.cursor = Object.assign(createElement("i", "cursor"), { hidden: true });
  timeline.row = createElement("li", "", header, createElement("div", "track", canvas, timeline.cursor), ...createWarnings(timeline));
  return timeline.row;
}

function createWarnings(timeline) {
  const warnings = timeline.clips.flatMap((clip) => (clip.warnings ?? []).map((text) => ({ clip, text })));
  const warningsByTemplate = Map.groupBy(warnings, ({ text }) => text.replace(/[\d:.]+/g, ""));
  return [...warningsByTemplate.values()].map(([{ clip, text }, ...others]) =>
    createElement("p", "warning", `${clip.name}${others.length ? ` and ${formatCount(others.length, "more file")}` : ""}: ${text}`));
}

function createAxis({ start, end }) {
  const maxTickCount = innerWidth < 700 ? 5 : 9;
  const tickInterval = TICK_INTERVALS_S.find((interval) => (end - start) / interval <= maxTickCount) ?? TICK_INTERVALS_S.at(-1);
  const axis = createElement("div", "axis"), step = Math.min(tickInterval, 900); // The UTC offset can change between ticks.
  for (let time = Math.ceil(start / step) * step; time < end - (end - start) / 15; time += step) {
    if ((time + getUtcOffset(time)) % tickInterval) continue;
    const tick = axis.appendChild(createElement("span", "", formatTimeOfDay(time).slice(0, tickInterval < 60 ? 8 : 5)));
    tick.style.left = `${(100 * (time - start)) / (end - start)}%`;
  }
  return axis;
}

function buildTimelines() {
  // A canvas is drawn when it nears the viewport, and again when it is resized.
  const resizeObserver = new ResizeObserver((entries) =>
    entries.forEach(({ target }) => target.clientWidth && drawTimeline(target, target.timeline)));
  const intersectionObserver = new IntersectionObserver((entries) =>
    entries.forEach((entry) => entry.isIntersecting && resizeObserver.observe(entry.target)), { rootMargin: "400%" });
  for (const [day, dayTimelines] of Map.groupBy(timelines, (timeline) => timeline.day)) {
    const heading = createElement("div", "day-heading", createElement("h3", "", formatDay(day)), day ? createAxis(dayTimelines[0]) : "");
    $("days").append(createElement("section", "day", heading, createElement("ul", "", ...dayTimelines.map(createTimelineRow))));
  }
  for (const canvas of $("days").querySelectorAll("canvas")) intersectionObserver.observe(canvas);
  renderGapList();
}

function renderGapList() {
  if (!gaps.length) return;
  const totalDuration = [...gapsByAxis.values()].reduce((sum, axisGaps) => sum + computeGapDuration(axisGaps), 0);
  const cameras = [...new Set(gaps.map((gap) => gap.camera))];
  const cameraText = cameras.length > 3 ? formatCount(cameras.length, "camera") : cameras.join(", ");
  const summary = `Not scored: ${joinFields(totalDuration && formatDuration(totalDuration), formatCount(gaps.length, "gap"), cameraText)}`;
  const getDuration = (gap) => (isBounded(gap) ? gap.end - gap.start : Number.MAX_VALUE);
  const listedGaps = new Set(gaps.toSorted((a, b) => getDuration(b) - getDuration(a)).slice(0, MAX_LISTED_GAPS));
  const lines = gaps.filter((gap) => listedGaps.has(gap)).map((gap) => joinFields(gap.camera, formatGap(gap)));
  if (gaps.length > lines.length) lines.push(`and ${gaps.length - lines.length} shorter`);
  $("gaps").querySelector("ul").append(...lines.map((line) => createElement("li", "", line)));
  $("gaps").querySelector("summary").textContent = $("gap-total").textContent = summary;
  $("gaps").hidden = $("gap-total").hidden = false;
  $("gaps").open = lines.length <= 10;
  $("gap-total").onclick = () => void ($("gaps").open = true);
}

function filterTimelines() {
  const matchesFilter = (id, value) => ["", value].includes($(id).value);
  for (const { row, camera, day } of timelines) row.hidden = !(matchesFilter("camera", camera) && matchesFilter("day", formatDay(day)));
  for (const section of $("days").children) section.hidden = !section.querySelector("li:not([hidden])");
}

function renderCursor(clip, seconds) {
  for (const { axisKey, start, end, cursor } of timelines) {
    const fraction = (clip?.start + seconds - start) / (end - start);
    cursor.hidden = !(axisKey === clip?.axisKey && fraction >= 0 && fraction <= 1);
    if (!cursor.hidden) cursor.style.left = `${100 * fraction}%`;
  }
}

"use strict";
// The selected event, its caption, and the entry of verdicts.

const VERDICT_DEBOUNCE_MS = 600; // How long an automatically selected event must be visible before it accepts a verdict.
let currentEvent = null; // The displayed event.
let requestedEvent = null; // During overlay playback, the event that the user selected, until the playhead leaves it.
let autoSelectedAt = -Infinity; // When the automatically selected event became visible; Infinity while it loads.
let selectionId = 0; // Increments with each selection, since a video can finish loading after the next one.

const getOverlayVideo = (clip) => ({ clip, offset: 0, ...clip.overlay });
const isOverlayLoaded = () => currentVideo?.expectedDuration !== undefined;

function scrollToViewer() {
  $("viewer").scrollIntoView({ block: "nearest" });
}

function setCurrentEvent(event, title, detail, clip) {
  currentEvent = event;
  $("caption-title").textContent = title;
  $("caption-detail").textContent = detail;
  $("caption-file").textContent = clip ? `File: ${clip.name}${event && !clip.isUntimed ? `, at ${formatTimecode(event.start)}` : ""}` : "";
  $("caption-file").title = event?.originalPaths.join("\n") ?? "";
  $("caption-note").textContent = clip?.isOutdated
    ? "This video is outdated: its boxes reflect earlier settings, and its source file no longer exists."
    : "";
  const { thumbnail, referenceImage, isEvent } = event ?? {};
  $("comparison").hidden = !(thumbnail && (referenceImage || !isEvent)); // The video of a near miss has no box.
  for (const [image, url] of [[$("event-image"), thumbnail], [$("reference-image"), referenceImage]]) {
    image.parentElement.hidden = !url;
    if (url) image.src = url;
  }
  resetZoneEditor(event);
  highlightEvent(event);
  renderButtons();
}

function showEventCaption(event) {
  const { clip, start } = event;
  const detail = joinFields(getSourceLabel(clip), formatClipTime(clip, start), formatEventDuration(event), `score ${event.score.toFixed(2)}`);
  setCurrentEvent(event, event.isEvent ? event.reason : `${event.reason}, but ${describeNearMiss(event)}`, detail, clip);
}

const formatPosition = (clip, time) => joinFields(getSourceLabel(clip), formatClipTime(clip, time));

function showPlaceholder(title, detail, message) {
  selectionId++;
  unloadVideo(message);
  setCurrentEvent(null, title, detail);
  renderCursor(null);
}

// Without `autoplay`, pauses on the frame of the event's box. Returns whether `event` is still selected.
async function selectEvent(event, { autoplay = true } = {}) {
  const { clip, video, videoStart } = event, posterTime = autoplay ? null : event.posterTime, id = ++selectionId;
  autoSelectedAt = -Infinity;
  requestedEvent = event;
  showEventCaption(event);
  renderCursor(clip, event.start);
  if (video) await playVideo({ clip, url: video, offset: videoStart }, videoStart, posterTime);
  else if (clip.overlay) await playVideo(getOverlayVideo(clip), videoStart, posterTime);
  else unloadVideo("No video: the source file was missing, changed or not retained when this page was written.");
  renderButtons();
  return id === selectionId;
}

function openEvent(event) {
  selectEvent(event);
  scrollToViewer();
}

async function playOverlayAt(clip, time) {
  if (!clip.overlay) {
    showPlaceholder("no event", formatPosition(clip, time), "Only events have a video here: this file was scored without an overlay.");
    return renderCursor(clip, time);
  }
  selectionId++;
  autoSelectedAt = -Infinity;
  requestedEvent = null;
  syncCaption(clip, time, { force: true });
  await playVideo(getOverlayVideo(clip), time);
  renderButtons();
}

function syncCaption(clip, time, { force = false } = {}) {
  const activeEvents = getEventsRelativeTo(clip).filter(({ start, end }) => start - 0.05 <= time && time <= end + 0.05).map(({ event }) => event);
  // Other events take precedence over a persistent one, which would otherwise receive their verdicts.
  const transientEvents = activeEvents.filter(({ isPersistent }) => !isPersistent);
  const candidates = transientEvents.length ? transientEvents : activeEvents;
  const event = candidates.includes(currentEvent) ? currentEvent : candidates[0];
  if (!event) setCurrentEvent(null, "no event", formatPosition(clip, time), clip);
  else if (event !== currentEvent || force) showEventCaption(event);
}

function handlePlayheadChange() {
  const time = getPlayhead();
  if (time === null) return;
  renderCursor(currentVideo.clip, time);
  if (!isOverlayLoaded()) return; // An event's video keeps that event's caption throughout.
  if (requestedEvent) {
    const { videoStart, videoEnd } = requestedEvent;
    if (videoEnd <= time && time < videoEnd + 1 && !player.paused && !player.seeking) {
      player.pause();
      player.addEventListener("play", () => time <= getPlayhead() && (requestedEvent = null), { once: true });
    }
    if (videoStart - 0.05 <= time && time <= videoEnd + 1) return;
  }
  requestedEvent = null;
  syncCaption(currentVideo.clip, time);
}

function moveSelection(step) {
  const visibleEvents = getFilteredEvents().filter((event) => !isCollapsed(event));
  const index = visibleEvents.indexOf(currentEvent), nextEvent = visibleEvents[index < 0 ? 0 : index + step];
  if (nextEvent) openEvent(nextEvent);
}

// Collapsed repeats come after all other unreviewed events.
function findNextUnreviewed() {
  const filtered = getFilteredEvents(), nextIndex = filtered.indexOf(currentEvent) + 1;
  const unreviewed = [...filtered.slice(nextIndex), ...filtered.slice(0, nextIndex)].filter((event) => !event.verdict);
  return unreviewed.find((event) => !isCollapsed(event)) ?? unreviewed[0];
}

function isPlayerVisible() {
  const { top, bottom } = $("screen").getBoundingClientRect(), center = (top + bottom) / 2;
  return center > 0 && center < innerHeight;
}

async function submitVerdict(verdict) {
  if (!currentEvent) return;
  if (!isPlayerVisible()) return scrollToViewer();
  if (performance.now() - autoSelectedAt < VERDICT_DEBOUNCE_MS) { // A double tap, which restarts the debounce interval.
    autoSelectedAt = Math.max(autoSelectedAt, performance.now());
    return;
  }
  annotateEvents([currentEvent], verdict);
  const isWatchingOverlay = isOverlayLoaded() && !requestedEvent; // Continuous playback is not interrupted.
  const nextEvent = verdict && !isWatchingOverlay && findNextUnreviewed();
  if (!nextEvent) return;
  const selection = selectEvent(nextEvent);
  autoSelectedAt = Infinity;
  if (await selection) autoSelectedAt = performance.now();
}

function annotateEvents(targetEvents, verdict) {
  for (const event of targetEvents) setVerdict(event, verdict);
  refreshAnnotations();
}

function renderButtons() {
  for (const verdict of ["real", "false"]) {
    $(verdict).setAttribute("aria-pressed", currentEvent?.verdict === verdict);
    $(verdict).disabled = !currentEvent;
  }
  $("clear").disabled = !currentEvent?.verdict;
  $("save-video").disabled = !currentEvent?.video;
  $("play-overlay").hidden = !currentVideo?.clip.overlay || isOverlayLoaded();
}

const selectedVideoIds = content.selectedVideoIds && new Set(content.selectedVideoIds);
const isInSelection = ({ row }) => !selectedVideoIds || !row.footage || selectedVideoIds.has(row.footage.toLowerCase());

function refreshAnnotations() {
  matchAnnotations();
  renderVerdicts();
  renderButtons();
  const reviewedCount = events.filter((event) => event.verdict).length;
  $("reviewed").textContent = events.length ? `${reviewedCount} of ${events.length} reviewed` : "";
  $("unsaved").style.visibility = hasUnsavedAnnotations() ? "" : "hidden";
  $("save").disabled = !(getStoredAnnotations().length || content.savedAnnotations.length);
  const unmatched = unmatchedAnnotations.filter((annotation) => annotation.verdict && isInSelection(annotation));
  const realCount = unmatched.filter(({ verdict }) => verdict === "real").length;
  $("unmatched").hidden = !unmatched.length;
  $("unmatched").querySelector("summary").textContent =
    `${formatCount(unmatched.length, "mark")} matched no current event: ${unmatched.length - realCount} false, ${realCount} real. No mark is deleted.`;
  $("unmatched").querySelector("ul").replaceChildren(...unmatched.map(({ row, timeRange, frameRange, verdict }) => {
    const position = timeRange ? formatTimecode(timeRange[0]) : frameRange && `frame ${frameRange[0]}`;
    return createElement("li", "", joinFields(row.clip, position, row.reason, verdict));
  }));
  if (fallbackStorage.size) showNotice("This browser cannot store marks for this page. Save them before you leave.");
}

function showNotice(text) {
  $("notice").textContent = text;
  $("notice").hidden = false;
}

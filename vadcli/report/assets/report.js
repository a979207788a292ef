"use strict";
// Binds the buttons and keys, and initializes the page.

function saveAnnotationFile() {
  matchAnnotations(); // The storage event for another tab's annotation may still be pending.
  downloadFile(URL.createObjectURL(new Blob([exportAnnotations()], { type: "text/csv" })), "review.csv");
  $("saved").hidden = false;
  refreshAnnotations();
}

async function loadAnnotationFile() {
  const [file] = $("annotation-file").files;
  if (!file) return;
  try {
    const annotations = importAnnotations(await file.text(), file.lastModified).filter(({ verdict }) => verdict);
    const matchedCount = annotations.filter((annotation) => findMatchingSegments(annotation).length).length;
    showNotice(`Matched ${matchedCount} of ${formatCount(annotations.length, "mark")} in ${file.name}.`);
  } catch (error) {
    showNotice(`${file.name} was not loaded: ${error.message}.`);
  }
  $("annotation-file").value = "";
  refreshAnnotations();
}

function applyFilters() {
  filterList();
  filterTimelines();
  const filtered = getFilteredEvents(), unreviewed = filtered.filter((event) => !event.verdict);
  const firstEvent = unreviewed.find((event) => !isCollapsed(event)) ?? unreviewed[0] ?? filtered[0];
  if (firstEvent) selectEvent(firstEvent, { autoplay: false });
  else showPlaceholder("no event", "", $("empty").textContent);
}

function renderTotals() {
  const datedTimelines = timelines.filter((timeline) => timeline.day);
  const cameraCount = new Set(timelines.map((timeline) => timeline.camera)).size;
  const thresholds = new Set(clips.map((clip) => clip.threshold));
  $("totals").textContent = joinFields(
    formatCount(events.filter((event) => event.isEvent).length, "event"),
    datedTimelines.length ? formatCount(cameraCount, "camera") : formatCount(clips.length, "clip"),
    datedTimelines.length
      ? [datedTimelines.at(-1).start, datedTimelines[0].end].map((timestamp) => formatDateTime(timestamp).slice(0, -3)).join(" to ")
      : `${formatDuration(clips.reduce((sum, clip) => sum + clip.duration, 0))} of video`,
    content.damagedResultCount && `${formatCount(content.damagedResultCount, "damaged result")} left out`);
  $("threshold").textContent = [...thresholds].sort((a, b) => a - b).join(" or ");
}

const actions = {
  previous: () => moveSelection(-1),
  next: () => moveSelection(1),
  real: () => submitVerdict("real"),
  false: () => submitVerdict("false"),
  clear: () => submitVerdict(""),
  save: saveAnnotationFile,
  load: () => $("annotation-file").click(),
  "save-video": () => saveVideo(currentEvent),
  "play-overlay": () => playOverlayAt(currentVideo.clip, Math.max(getPlayhead() ?? 0, 0)),
  reset: () => {
    $("filters").querySelectorAll("select").forEach((filter) => (filter.value = ""));
    applyFilters();
  },
};
for (const [id, action] of Object.entries(actions)) $(id).onclick = action;
$("annotation-file").onchange = loadAnnotationFile;
$("filters").onchange = applyFilters;
player.addEventListener("timeupdate", handlePlayheadChange);
player.addEventListener("seeking", handlePlayheadChange);
$("scrubber").addEventListener("input", () => (requestedEvent = null));
addEventListener("storage", refreshAnnotations);
addEventListener("beforeunload", (unloadEvent) => fallbackStorage.size && hasUnsavedAnnotations() && unloadEvent.preventDefault());

const keyBindings = {
  arrowup: actions.previous, arrowleft: actions.previous, k: actions.previous, p: actions.previous,
  arrowdown: actions.next, arrowright: actions.next, j: actions.next, n: actions.next,
  r: actions.real, f: actions.false, u: actions.clear, " ": togglePlayback,
};
document.addEventListener("keydown", (keyEvent) => {
  const action = keyBindings[keyEvent.key?.toLowerCase()];
  if (keyEvent.target.matches("select")) { // In a filter, keys only select options.
    if (keyEvent.key === "Escape") keyEvent.target.blur();
    return;
  }
  if (keyEvent.repeat && keyEvent.key === "Enter") keyEvent.preventDefault(); // It would click the focused button repeatedly.
  if (!action || keyEvent.ctrlKey || keyEvent.metaKey || keyEvent.altKey) return;
  keyEvent.preventDefault();
  if (!keyEvent.repeat || action === actions.next || action === actions.previous) action();
}, true);
// Firefox clicks the focused button when the space bar is released.
document.addEventListener("keyup", (keyEvent) => keyEvent.key === " " && !keyEvent.target.matches("select") && keyEvent.preventDefault());

renderTotals();
buildList();
buildTimelines();
if (content.metrics) renderMetrics(content.metrics);
refreshAnnotations();
applyFilters();

"use strict";
// The ranked event list: its rows, filters and groups of repeats.

const STATE_PREDICATES = {
  "Not reviewed": (event) => !event.verdict,
  "Marked real": (event) => event.verdict === "real",
  "Marked false": (event) => event.verdict === "false",
  Uncertain: (event) => event.isUncertain,
  ...(content.metrics && { "False alarms": (event) => event.isFalseAlarm }),
};
const FILTER_PREDICATES = {
  camera: (event, camera) => event.clip.camera === camera,
  day: (event, dayLabel) => event.days.some((day) => formatDay(day) === dayLabel),
  reason: (event, reason) => event.reason === reason,
  clip: (event, name) => event.clips.some((clip) => clip.name === name),
  filter: (event, state) => STATE_PREDICATES[state](event),
};
const expandedGroupIds = new Set();
let groups = new Map(); // Maps each group ID to its events that pass the filters, in rank order.

const getFilteredEvents = () => [...groups.values()].flat();
const isCollapsed = (event) => !expandedGroupIds.has(event.groupId) && groups.get(event.groupId)?.[0] !== event;
const describeNearMiss = (event) => (event.score < event.clip.threshold ? "under the threshold" : "too brief for an event");

function buildList() {
  for (const event of events) {
    const { clip } = event, image = createElement("img", "");
    Object.assign(image, { loading: "lazy", alt: "" }, event.thumbnail && { src: event.thumbnail });
    event.button = createElement("button", "event", image,
      createElement("span", "",
        createElement("span", "name", event.reason),
        createElement("span", "detail", getSourceLabel(clip)),
        createElement("span", "detail", joinFields(formatClipTime(clip, event.start), formatEventDuration(event)))),
      createElement("span", "",
        createElement("span", "score", event.score.toFixed(2)),
        createElement("span", "tag open", event.isOpen ? "still there" : ""),
        createElement("span", "tag uncertain", event.isUncertain ? "uncertain" : ""),
        createElement("span", "tag", !event.isEvent ? describeNearMiss(event) : event.isFalseAlarm ? "false alarm" : ""),
        createElement("span", "tag verdict")));
    event.button.classList.toggle("near-miss", !event.isEvent);
    event.button.onclick = () => openEvent(event);
    event.listItem = createElement("li", "", event.button);
    event.listItem.dataset.id = event.id;
  }
  const sortUnique = (names) => [...new Set(names)].sort(new Intl.Collator("en", { numeric: true }).compare);
  const filterOptions = {
    camera: sortUnique(content.timelines.map((timeline) => timeline.camera)),
    day: [...new Set(content.timelines.map((timeline) => formatDay(timeline.day)))],
    reason: sortUnique(events.map((event) => event.reason)),
    clip: sortUnique(events.flatMap((event) => event.clips.map((clip) => clip.name))),
    filter: Object.keys(STATE_PREDICATES),
  };
  for (const [id, names] of Object.entries(filterOptions)) $(id).append(...names.map((name) => new Option(name, name)));
}

function filterList() {
  const activeFilters = Object.entries(FILTER_PREDICATES).filter(([id]) => $(id).value);
  const matches = events.filter((event) => activeFilters.every(([id, predicate]) => predicate(event, $(id).value)));
  groups = Map.groupBy(matches, (event) => event.groupId);
  $("reset").disabled = !activeFilters.length;
  $("match-count").textContent = activeFilters.length ? `${matches.length} of ${events.length}` : "";
  $("empty").hidden = matches.some((event) => event.isEvent) || Boolean(activeFilters.length && matches.length);
  $("empty").textContent = activeFilters.length
    ? "No event matches these filters."
    : `No events in the scored video.${matches.length ? " These are its highest scores." : ""}`;
  renderList();
}

function renderList() {
  const listItems = [...groups.values()].flatMap(([topEvent, ...repeats]) => {
    topEvent.listItem.className = "";
    for (const repeat of repeats) repeat.listItem.className = "repeat";
    const visibleItems = repeats.filter((repeat) => !isCollapsed(repeat)).map((repeat) => repeat.listItem);
    return repeats.length ? [topEvent.listItem, createGroupBar(topEvent, repeats), ...visibleItems] : [topEvent.listItem];
  });
  $("events").replaceChildren(...listItems);
}

function createGroupBar(topEvent, repeats) {
  const { groupId, clip } = topEvent, isExpanded = expandedGroupIds.has(groupId);
  const times = [topEvent, ...repeats].map((event) => event.clip.start - clip.start + event.start).sort((a, b) => a - b);
  const rangeText = [times[0], times.at(-1)].map((time) => formatClipTime(clip, time).slice(-8)).join("–");
  const toggleButton = createElement("button", "toggle", `${formatCount(repeats.length, "repeat")} at this position, ${rangeText}`);
  toggleButton.setAttribute("aria-expanded", isExpanded);
  toggleButton.onclick = () => {
    isExpanded ? expandedGroupIds.delete(groupId) : expandedGroupIds.add(groupId);
    renderList();
  };
  const bar = createElement("li", "group", toggleButton);
  const unreviewed = repeats.filter((repeat) => !repeat.verdict);
  if (isExpanded && topEvent.verdict && unreviewed.length) { // Offered only while their thumbnails are visible.
    const applyButton = createElement("button", "apply-to-group", `Mark ${unreviewed.length} more ${topEvent.verdict}`);
    applyButton.onclick = () => annotateEvents(unreviewed, topEvent.verdict);
    bar.append(applyButton);
  }
  return bar;
}

function renderVerdicts() {
  for (const { button, verdict } of events.filter((event) => event.button.dataset.verdict !== event.verdict)) {
    button.dataset.verdict = verdict;
    button.querySelector(".verdict").textContent = verdict && `marked ${verdict}`;
  }
  if (expandedGroupIds.size) renderList();
}

function highlightEvent(event) {
  for (const other of events) if (other !== event) other.button.removeAttribute("aria-current");
  if (!event) return;
  event.button.setAttribute("aria-current", true);
  if (groups.has(event.groupId) && isCollapsed(event)) {
    expandedGroupIds.add(event.groupId);
    renderList();
  }
  const list = $("events"), { listItem } = event;
  if (listItem.isConnected) list.scrollTop = listItem.offsetTop - (list.clientHeight - listItem.offsetHeight) / 2;
}

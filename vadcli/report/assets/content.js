"use strict";
// Parses the data from report/content.py, and formats times and numbers. Times are in seconds.

const $ = (id) => document.getElementById(id);
const content = JSON.parse($("content").textContent);
const { clips, events } = content;

// Names come from untrusted files, so strings are always appended as text nodes, never as HTML.
function createElement(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const joinFields = (...fields) => fields.filter(Boolean).join(" · ");

function formatTimecode(seconds) {
  const pad = (value) => String(Math.floor(value) % 60).padStart(2, "0");
  return `${Math.floor(seconds / 3600)}:${pad(seconds / 60)}:${pad(seconds)}`;
}

function formatDuration(seconds) {
  const minutes = Math.round(seconds / 60);
  if (seconds < 120) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  if (minutes < 60) return `${minutes} min`;
  return `${Math.floor(minutes / 60).toLocaleString("en")} h${minutes % 60 ? ` ${minutes % 60} min` : ""}`;
}

function formatEventDuration({ start, end, isPersistent, isOpen }) {
  return `${isOpen ? "still there after " : isPersistent ? "stayed " : ""}${formatDuration(end - start)}`;
}

// Clock times use the time zone of the machine that wrote the page, not the browser's.
function getUtcOffset(timestamp) {
  return (content.utcOffsets.findLast(([since]) => since <= timestamp) ?? content.utcOffsets[0])[1];
}

const formatDateTime = (timestamp) =>
  new Date((timestamp + getUtcOffset(timestamp)) * 1000).toISOString().slice(0, 19).replace("T", " ");
const formatDate = (timestamp) => formatDateTime(timestamp).slice(0, 10);
const formatTimeOfDay = (timestamp) => formatDateTime(timestamp).slice(11);
const formatWeekday = (day) => new Date(day).toLocaleDateString("en", { weekday: "short", timeZone: "UTC" });
const formatDay = (day) => (day ? `${formatWeekday(day)} ${day}` : "No clock time");
const formatClipTime = (clip, seconds) => (clip.isUntimed ? formatTimecode(seconds) : formatDateTime(clip.start + seconds));
const getSourceLabel = (clip) => (clip.isUntimed ? clip.name : clip.camera);

// A camera has one time axis for its files with a clock time and one for those without.
const getAxisKey = (camera, isUntimed) => `${Boolean(isUntimed)} ${camera}`;
for (const clip of clips) {
  clip.axisKey = getAxisKey(clip.camera, clip.isUntimed);
  clip.axisRange = (clip.scoredRange ?? [0, clip.duration]).map((seconds) => clip.start + seconds);
}
for (const event of events) {
  event.clips = event.clips.map((index) => clips[index]);
  event.clip = event.clips[0];
  event.days = []; // Filled by timelines.js.
  // A persistent event can last for days. Only its video's range is highlighted and clickable.
  event.activeDuration = (event.isPersistent ? Math.min(event.videoEnd, event.end) : event.end) - event.start;
}
const clipsByAxis = Map.groupBy(clips, (clip) => clip.axisKey);
const eventsByAxis = Map.groupBy(events, (event) => event.clip.axisKey);

// Returns the events on the time axis of `clip`, with `start` and `end` relative to `clip`.
function getEventsRelativeTo(clip) {
  return (eventsByAxis.get(clip.axisKey) ?? []).map((event) => {
    const offset = event.clip.start - clip.start;
    return { event, start: event.start + offset, end: event.end + offset };
  });
}

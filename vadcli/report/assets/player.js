"use strict";
// Loads and plays a video at a given clip time, or displays why it cannot.

const MAX_DOWNLOAD_BYTES = 300e6;
const player = $("player");
const isFileUrl = location.protocol === "file:";
// { clip, url, offset, expectedDuration?, durationTolerance? }. `offset` is the clip time of its first frame.
let currentVideo = null;
let loadController = null; // An AbortController while `currentVideo` is loading.
let pendingStartTime = null; // The video time at which Play starts, while a poster frame is displayed.

const getPlayhead = () => (currentVideo && !loadController ? currentVideo.offset + player.currentTime : null);

function unloadVideo(message = "") {
  loadController?.abort();
  currentVideo = loadController = null;
  if (player.src.startsWith("blob:")) URL.revokeObjectURL(player.src);
  player.removeAttribute("src");
  player.load();
  $("no-video").textContent = message;
  $("no-video").hidden = !message;
  renderTransport();
}

// Plays `video` from the clip time `startTime`. With `posterTime`, it pauses on that frame until Play.
async function playVideo(video, startTime, posterTime = null) {
  if (loadController || currentVideo?.url !== video.url) {
    unloadVideo();
    currentVideo = video;
    const { signal } = (loadController = new AbortController());
    try {
      await loadVideo(await getSeekableUrl(video.url, signal), signal);
      if (Math.abs(player.duration - video.expectedDuration) > video.durationTolerance) {
        throw new Error("This video has been replaced since the page was written. Run vad report again.");
      }
    } catch (error) {
      if (!signal.aborted) unloadVideo(error instanceof TypeError ? "The server does not respond." : error.message);
      return;
    }
    loadController = null;
  }
  const toVideoTime = (clipTime) => Math.max(clipTime - currentVideo.offset, 0);
  player.currentTime = toVideoTime(posterTime ?? startTime);
  pendingStartTime = posterTime === null ? null : toVideoTime(startTime);
  if (posterTime === null) player.play().catch(() => {}); // Rejects if another video is selected first.
  else player.pause();
  renderTransport();
}

function createMissingVideoError(url) {
  return new Error(
    `The video ${url} is missing, or this browser cannot play H.264. ` +
    "If the report was written again, reload this page; otherwise run vad report.");
}

// A browser cannot seek without HTTP range requests, so in that case the file is downloaded to a blob.
async function getSeekableUrl(url, signal) {
  if (isFileUrl) return url;
  const response = await fetch(url, { headers: { Range: "bytes=0-0" }, cache: "no-store", signal });
  if (!response.ok) throw createMissingVideoError(url);
  if (response.status === 206) return url;
  if (response.headers.get("Content-Length") > MAX_DOWNLOAD_BYTES) {
    throw new Error("This video is too large for a server without HTTP range requests. Open the page from disk, or use another server.");
  }
  return URL.createObjectURL(await response.blob());
}

function loadVideo(url, signal) {
  return new Promise((resolve, reject) => {
    signal.throwIfAborted();
    signal.onabort = reject;
    player.onloadedmetadata = resolve;
    player.onerror = () => {
      const error = createMissingVideoError(currentVideo.url);
      loadController ? reject(error) : unloadVideo(error.message);
    };
    player.src = url;
  });
}

function togglePlayback() {
  if (getPlayhead() === null) return;
  if (pendingStartTime !== null) player.currentTime = pendingStartTime;
  pendingStartTime = null;
  player.paused ? player.play().catch(() => {}) : player.pause();
}

function renderTransport() {
  const time = getPlayhead(), scrubber = $("scrubber");
  $("play").disabled = scrubber.disabled = time === null;
  $("play").textContent = player.paused ? "Play" : "Pause";
  $("position").textContent = time === null ? "" : formatClipTime(currentVideo.clip, time).slice(-8);
  scrubber.max = time === null ? 1 : player.duration;
  scrubber.value = player.currentTime;
  const toPercent = (clipTime) => `${(100 * (clipTime - currentVideo.offset)) / player.duration}%`;
  const isInVideo = ({ event, start }) =>
    event.isEvent && start + event.activeDuration >= currentVideo.offset && start <= currentVideo.offset + player.duration;
  const gradients = (time === null ? [] : getEventsRelativeTo(currentVideo.clip).filter(isInVideo)).map(({ event, start }) =>
    `linear-gradient(90deg, transparent ${toPercent(start)}, var(--alarm) 0 calc(${toPercent(start + event.activeDuration)} + 1px), transparent 0)`);
  scrubber.style.backgroundImage = gradients.join();
}

function downloadFile(url, fileName) {
  Object.assign(createElement("a", ""), { href: url, download: fileName }).click();
}

// A page at a file: URL cannot download a sibling file, so it loads the same bytes from a script.
function saveVideo(event) {
  const title = `${getSourceLabel(event.clip)} ${formatClipTime(event.clip, event.start)} ${event.reason}`;
  const fileName = `${title.replace(/[\s/\\]+/g, "_").replaceAll(":", "-")}.mp4`;
  if (!isFileUrl) return downloadFile(event.video, fileName);
  if (!event.videoScript) {
    return showNotice(`This video is too large to save from the page. Copy ${event.originalPaths[0] ?? event.video} from the results directory.`);
  }
  const script = Object.assign(createElement("script", ""), { src: event.videoScript });
  script.onload = () => {
    const bytes = Uint8Array.from(atob(script.video), (char) => char.charCodeAt(0));
    downloadFile(URL.createObjectURL(new Blob([bytes], { type: "video/mp4" })), fileName);
    script.remove();
  };
  script.onerror = () => unloadVideo(createMissingVideoError(event.video).message);
  document.head.append(script);
}

for (const type of ["play", "pause", "timeupdate"]) player.addEventListener(type, renderTransport);
player.onclick = $("play").onclick = togglePlayback;
$("scrubber").oninput = () => {
  player.currentTime = $("scrubber").value;
  pendingStartTime = null;
};
$("fullscreen").hidden = !document.fullscreenEnabled;
$("fullscreen").onclick = () => (document.fullscreenElement ? document.exitFullscreen() : $("viewer").requestFullscreen());

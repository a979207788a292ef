"use strict";
// Converts a rectangle dragged over an event's thumbnail to --ignore and --watch options.

function resetZoneEditor(event) {
  const editor = $("zone-editor"), box = $("zone-box");
  $("zones").hidden = !event?.thumbnail;
  box.hidden = $("zone-options").hidden = true; // The previous zone can belong to another camera.
  if (!event?.thumbnail) return;
  editor.querySelector("img").src = event.thumbnail;

  const getNormalizedPosition = ({ clientX, clientY }) => {
    const { left, top, width, height } = editor.getBoundingClientRect();
    const clamp = (fraction) => Math.min(Math.max(fraction, 0), 1);
    return [clamp((clientX - left) / width), clamp((clientY - top) / height)];
  };
  editor.onpointerdown = (downEvent) => {
    const [startX, startY] = getNormalizedPosition(downEvent);
    editor.setPointerCapture(downEvent.pointerId);
    editor.onpointerup = editor.onpointercancel = () => (editor.onpointermove = null);
    editor.onpointermove = (moveEvent) => {
      const [endX, endY] = getNormalizedPosition(moveEvent);
      const normalizedZone = [Math.min(startX, endX), Math.min(startY, endY), Math.abs(startX - endX), Math.abs(startY - endY)];
      const zone = normalizedZone.map((fraction, index) => Math.round(fraction * event.frameSize[index % 2]));
      box.hidden = $("zone-options").hidden = !(zone[2] && zone[3]);
      ["left", "top", "width", "height"].forEach((property, index) => (box.style[property] = `${100 * normalizedZone[index]}%`));
      // --ignore replaces the stored zones, so they are repeated.
      $("zone-ignore").textContent = [...event.ignoredZones, zone].map((ignoredZone) => `--ignore ${ignoredZone}`).join(" ");
      $("zone-watch").textContent = `--watch ${zone}`;
    };
  };
}

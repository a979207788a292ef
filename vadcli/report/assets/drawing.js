"use strict";
// Draws a timeline: scores in multiples of the threshold, on a background hatched where unscored.

const MAX_RELATIVE_SCORE = 3;
const rootStyle = getComputedStyle(document.documentElement);
const colors = Object.fromEntries(
  ["panel", "text", "muted", "curve", "alarm", "uncertain", "label", "gap"].map((name) => [name, rootStyle.getPropertyValue(`--${name}`)]));

function createHatchPattern(context, pixelRatio) {
  const tile = createElement("canvas", ""), tileSize = (tile.width = tile.height = Math.round(8 * pixelRatio));
  const tileContext = Object.assign(tile.getContext("2d"), { fillStyle: colors.gap, strokeStyle: colors.muted, lineWidth: pixelRatio });
  tileContext.fillRect(0, 0, tileSize, tileSize);
  tileContext.stroke(new Path2D(`M0 ${tileSize}L${tileSize} 0`));
  return context.createPattern(tile, "repeat");
}

function drawTimeline(canvas, timeline) {
  const pixelRatio = window.devicePixelRatio;
  const width = (canvas.width = Math.round(canvas.clientWidth * pixelRatio));
  const height = (canvas.height = Math.round(canvas.clientHeight * pixelRatio));
  const context = canvas.getContext("2d"), unscoredPattern = createHatchPattern(context, pixelRatio);
  const toX = (time) => ((time - timeline.start) / (timeline.end - timeline.start)) * width;
  const toY = (relativeScore) => Math.round(height * (1 - Math.min(relativeScore, MAX_RELATIVE_SCORE) / MAX_RELATIVE_SCORE));
  const fillRange = (fillStyle, start, end, { top = 0, bottom = height, minWidth = 1 } = {}) => {
    const left = Math.floor(toX(start));
    context.fillStyle = fillStyle;
    context.fillRect(left, top, Math.max(Math.ceil(toX(end)) - left, minWidth * pixelRatio), bottom - top);
  };
  const [uncertainMin, uncertainMax] = content.uncertainRange;

  fillRange(unscoredPattern, timeline.start, timeline.end);
  for (const clip of timeline.clips) fillRange(colors.panel, ...clip.axisRange);
  context.globalAlpha = 0.12;
  fillRange(colors.uncertain, timeline.start, timeline.end, { top: toY(uncertainMax), bottom: toY(uncertainMin) });
  context.globalAlpha = 1;

  const columnMaxima = new Float32Array(width);
  for (const { axisRange: [start, end], curve, threshold } of timeline.clips) {
    curve.forEach((score, bin) => {
      const [left, right] = [bin, bin + 1].map((edge) => toX(start + ((end - start) * edge) / curve.length));
      for (let column = Math.max(Math.floor(left), 0); column < Math.min(right, width); column++) {
        columnMaxima[column] = Math.max(columnMaxima[column], score / threshold);
      }
    });
  }
  columnMaxima.forEach((relativeScore, column) => {
    context.fillStyle = relativeScore >= 1 ? colors.alarm : colors.curve;
    context.fillRect(column, toY(relativeScore), 1, height);
  });
  // `minWidth` keeps short gaps and events visible.
  for (const { start, end } of timeline.gaps) fillRange(unscoredPattern, start ?? end, end ?? start, { minWidth: 3 });
  for (const { clip, start, end, score, isPersistent } of timeline.events.filter((event) => event.isEvent)) {
    fillRange(colors.alarm, clip.start + start, clip.start + start, { top: toY(score / clip.threshold), minWidth: 2 });
    if (isPersistent) fillRange(colors.alarm, clip.start + start, clip.start + end, { top: height - 3 * pixelRatio });
  }
  context.fillStyle = colors.muted;
  for (let x = 0; x < width; x += 8 * pixelRatio) context.fillRect(x, toY(1), 3 * pixelRatio, pixelRatio);

  context.font = `${11 * pixelRatio}px system-ui, sans-serif`;
  for (const clip of timeline.clips) {
    for (const [start, end] of clip.labels ?? []) {
      fillRange(colors.label, clip.start + start, clip.start + end, { bottom: 3 * pixelRatio, minWidth: 2 });
    }
    const [left, right] = [clip.start, clip.start + clip.duration].map(toX);
    if (!clip.isUntimed || right - left < 6 * pixelRatio) continue;
    if (clip.start) fillRange(colors.muted, clip.start, clip.start);
    context.fillStyle = colors.text;
    if (context.measureText(clip.name).width < right - left - 8 * pixelRatio) {
      context.fillText(clip.name, left + 4 * pixelRatio, 14 * pixelRatio);
    }
  }
}

"use strict";
// Renders the metrics against the labels of --gt.

const MAX_UNLABELED_NAMES = 20;

function renderMetrics({ frameAuc, frameEer, hitRate, falseAlarmRate, falseEventCount, roc, unlabeledNames }) {
  const formatPercent = (rate) => (rate === null ? "–" : `${(100 * rate).toFixed(1)}%`);
  $("labels").hidden = document.querySelector("#legend .label").hidden = false;
  const misses = clips.flatMap((clip) => (clip.misses ?? []).map(([start, end]) => ({ clip, start, end })));
  const omittedCount = unlabeledNames.length - MAX_UNLABELED_NAMES;
  const nameList = unlabeledNames.slice(0, MAX_UNLABELED_NAMES).join(", ") + (omittedCount > 0 ? ` and ${omittedCount} more` : "");
  $("metrics").textContent = [
    `Frame AUC ${frameAuc?.toFixed(3) ?? "–"}, EER ${formatPercent(frameEer)}`,
    `At the threshold: ${formatPercent(hitRate)} of anomalous and ${formatPercent(falseAlarmRate)} of normal frames`,
    `${formatCount(falseEventCount, "false alarm")}, ${misses.length} missed`,
    nameList && `Left out, without labels: ${nameList}`,
  ].join("\n");
  $("roc").setAttribute("points", roc.map(([x, y]) => [100 * x, 100 - 100 * y]).join(" "));
  $("operating-point").setAttribute("cx", 100 * falseAlarmRate);
  $("operating-point").setAttribute("cy", 100 - 100 * hitRate);
  for (const { clip, start, end } of misses) {
    const button = createElement("button", "", `Missed: ${clip.name} · ${formatTimecode(start)}–${formatTimecode(end)}`);
    button.onclick = () => {
      playOverlayAt(clip, start);
      scrollToViewer();
    };
    $("misses").append(createElement("li", "", button));
  }
}

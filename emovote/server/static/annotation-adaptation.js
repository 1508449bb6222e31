// The adaptation panel: the start button and the report.

import { createElement, getElement, setChildren, setEnabled, setText } from "./dom.js";
import { formatQuantity } from "./format.js";

const formatPoints = (fraction) => (100 * fraction).toFixed(1);
const formatSignedPoints = (fraction) => `${fraction < 0 ? "−" : "+"}${formatPoints(Math.abs(fraction))}`;
let displayedReport = "null";

export function showAdaptation({ running, base, obstacle, report, outdated }) {
  setText(
    getElement("adapt-about"),
    `This trains a new model from “${base}” and your corrections, and tests it on held-out corrections. ` +
      "Review in random order: trained on its errors alone, a model can get worse on the other recordings.",
  );
  setEnabled(getElement("adapt-start"), !running && !obstacle);
  setText(getElement("adapt-state"), formatStatus(running, obstacle, outdated));
  if (JSON.stringify(report) === displayedReport) return;
  displayedReport = JSON.stringify(report);
  setChildren(getElement("adapt-report"), report && renderReport(report));
}

function formatStatus(running, obstacle, outdated) {
  if (running) return "Adapting. This can take a few minutes, and you can keep annotating.";
  return obstacle ?? (outdated ? "Your corrections have changed since this result." : "");
}

function renderReport({ error, verdict, gain, cautions }) {
  if (error) return [createElement("p", { class: "error-message" }, error)];
  const warningList = createElement(
    "ul",
    {},
    cautions.map((warning) => createElement("li", {}, warning)),
  );
  return [
    createElement("p", {}, createElement("strong", {}, verdict)),
    ...(gain ? renderGain(gain) : []),
    cautions.length ? warningList : null,
    createElement(
      "p",
      {},
      createElement("a", { class: "button", href: "v1/desk/adaptation/model", download: "" }, "Download the model"),
    ),
    createElement(
      "p",
      { class: "muted" },
      "To use it: ",
      createElement("code", {}, "emovote serve --model adapted.emovote"),
    ),
  ];
}

function renderGain(gain) {
  const { before, after, difference, interval, chance, learned, tested, split } = gain;
  const createScore = (value, name) =>
    createElement("p", {}, createElement("b", {}, value), createElement("span", { class: "muted" }, name));
  const range = interval
    ? `95% interval ${formatSignedPoints(interval[0])} to ${formatSignedPoints(interval[1])}`
    : "no interval";
  const sample =
    tested < learned ? `the ${tested} of ${learned} that were picked at random` : formatQuantity(tested, "recording");
  return [
    createElement(
      "div",
      { class: "scores" },
      createScore(`${formatPoints(before)}%`, `before: ${gain.correct_before} of ${tested} correct`),
      createScore(`${formatPoints(after)}%`, `adapted: ${gain.correct_after} of ${tested} correct`),
      createScore(formatSignedPoints(difference), `points; ${range}`),
    ),
    createElement(
      "p",
      { class: "muted" },
      "The scores are the unweighted average recall (UAR) on your labels. " +
        "“Before” is the served model with the prior that this page uses. " +
        `Chance level is ${formatPoints(chance)}%. Tested on ${sample}: ${split}.`,
    ),
  ];
}

// Rendering of predictions. TASKS holds what differs between classification and regression.
//
// A prediction has `error`, or else `votes` as [voter, vote] pairs with either `label` and `probabilities` as
// [class, probability] pairs, or `values` as [target, value, low, high]. One from `parsePrediction` also has
// `baseline`, and the [target, value] pairs of further heads as `extraValues`.

import { createTag, getColour } from "./colours.js";
import { createElement } from "./dom.js";
import { formatPercent, formatRating, formatSigned } from "./format.js";

// The same threshold as in plots and in the terminal.
const DOUBTFUL_PERCENT = 60;
const BASELINE_DESCRIPTIONS = {
  none: "none (too little speech)",
  recording: "estimated from the recording",
  stream: "estimated from the stream so far",
};

const TASKS = {
  classes: {
    parseRow: (row, model) => ({
      label: row.label,
      probabilities: model.names.map((name) => [name, row[`p_${name}`]]),
      votes: model.voters.map((voter) => [voter, row[voter]]),
    }),
    formatShort: formatLabel,
    format: (prediction) => `${formatLabel(prediction)} ${formatPercent(getConfidence(prediction))}`,
    getColour: (prediction) => getColour(prediction.label),
    renderDecision: createProbabilityTable,
    renderVotes: (prediction) =>
      createTable(
        null,
        prediction.votes.map(([voter, vote]) => createRow(voter, vote ? createTag(vote) : "no prediction")),
      ),
  },
  numbers: {
    parseRow: (row, model) => ({
      values: model.names.map((name) => [name, row[name], row[`${name}_low`], row[`${name}_high`]]),
      votes: model.voters.map((voter) => [voter, model.names.map((name) => row[`${voter}_${name}`])]),
    }),
    formatShort: (prediction) => prediction.values.map(([, value]) => formatRating(value)).join(" · "),
    format: (prediction) => prediction.values.map(([target, value]) => `${target} ${formatRating(value)}`).join(", "),
    getColour: () => "var(--blue)",
    renderDecision: createValueTable,
    renderVotes: createVoterValueTable,
  },
};

const getTask = (prediction) => TASKS[prediction.values ? "numbers" : "classes"];

const getConfidence = (prediction) => Math.max(...prediction.probabilities.map(([, probability]) => probability));

export const isDoubtful = (prediction) =>
  Boolean(prediction.label) && Math.round(100 * getConfidence(prediction)) < DOUBTFUL_PERCENT;

function formatLabel(prediction) {
  return isDoubtful(prediction) ? `${prediction.label}?` : prediction.label;
}

/** Parse one row of `/v1/predict`. */
export function parsePrediction(row, model) {
  if (row.error) return { error: row.error };
  const extraValues = model.extra_targets.map((target) => [target, row[target]]);
  return { ...TASKS[model.task].parseRow(row, model), extraValues, baseline: row.speaker_baseline };
}

/** Name the prior, and the baseline that `prediction` used or else the model's setting. Regression has neither. */
export function describeSettings(model, prediction = {}) {
  if (model.task !== "classes") return "";
  const total = Object.values(model.prior ?? {}).reduce((sum, weight) => sum + weight, 0);
  const prior = model.prior && model.names.map((name) => `${name} ${formatPercent(model.prior[name] / total)}`);
  const baseline = BASELINE_DESCRIPTIONS[prediction.baseline] ?? model.baseline;
  return `Prior: ${prior?.join(", ") ?? "equal"}. Speaker baseline: ${baseline}.`;
}

export const formatShortPrediction = (prediction) =>
  prediction.error ? "no prediction" : getTask(prediction).formatShort(prediction);

export const formatPrediction = (prediction) =>
  prediction.error ? "no prediction" : getTask(prediction).format(prediction);

export const getPredictionColour = (prediction) =>
  prediction.error ? "var(--silence)" : getTask(prediction).getColour(prediction);

export function createPredictionPanel(prediction, title) {
  if (prediction.error)
    return createElement("div", {}, createElement("h4", {}, title), `No prediction: ${prediction.error}.`);
  return createElement(
    "div",
    { class: "prediction" },
    createElement(
      "div",
      { class: "decision" },
      createElement("h4", {}, title),
      getTask(prediction).renderDecision(prediction),
      prediction.extraValues?.length ? createExtraValueList(prediction) : null,
    ),
    createElement(
      "div",
      { class: "votes" },
      createElement("h4", {}, "Predictions by voter"),
      getTask(prediction).renderVotes(prediction),
    ),
  );
}

function createProbabilityTable(prediction) {
  const sortedProbabilities = [...prediction.probabilities].sort((first, second) => second[1] - first[1]);
  const rows = sortedProbabilities.map(([label, probability]) =>
    createElement(
      "tr",
      { class: label === prediction.label ? "first" : "" },
      createRowHeader(label),
      createElement(
        "td",
        { class: "bar" },
        createElement("div", { "--probability": probability, "--colour": getColour(label) }),
      ),
      createElement("td", { class: "probability" }, formatPercent(probability)),
    ),
  );
  return createTable(null, rows);
}

function createExtraValueList(prediction) {
  const items = prediction.extraValues.map(([target, value]) =>
    createElement("span", {}, `${target} `, createElement("b", {}, formatSigned(value))),
  );
  return createElement("p", { class: "extra-values" }, items);
}

function createValueTable(prediction) {
  const rows = prediction.values.map(([target, value, low, high]) =>
    createRow(
      target,
      createElement("b", {}, formatRating(value)),
      low == null ? "unknown" : `${formatRating(low)} to ${formatRating(high)}`,
    ),
  );
  return createTable(["Rating", "Value", "90% interval"], rows);
}

function createVoterValueTable(prediction) {
  const formatCell = (value) => (value == null ? "none" : formatRating(value));
  const rows = prediction.votes.map(([voter, values]) => createRow(voter, ...values.map(formatCell)));
  return createTable(["Voter", ...prediction.values.map(([target]) => target)], rows);
}

function createTable(titles, rows) {
  const cells = titles?.map((title) => createElement("th", { scope: "col" }, title));
  const head = titles && createElement("thead", {}, createElement("tr", {}, cells));
  return createElement("table", {}, head, createElement("tbody", {}, rows));
}

function createRow(name, ...cells) {
  return createElement(
    "tr",
    {},
    createRowHeader(name),
    cells.map((cell) => createElement("td", {}, cell)),
  );
}

function createRowHeader(name) {
  const MAX_UNWRAPPED_LENGTH = 14;
  return createElement("th", { scope: "row", class: name.length > MAX_UNWRAPPED_LENGTH ? "long" : "" }, name);
}

// The annotation controls: one button per label, or one input per rating.
// An annotation is a set of cells in the corrections table: { label: "anger" } or { arousal: "3.5" }.

import { createTag } from "./colours.js";
import { createElement, getElement, setChildren } from "./dom.js";

const DIGITS = [..."1234567890"];

export function formatAnnotation(annotation) {
  return (
    annotation.label ??
    Object.entries(annotation)
      .map(([target, value]) => `${target} ${value}`)
      .join(", ")
  );
}

class LabelButtons {
  #choices = [];
  #buttons = [];
  #onAnnotate;

  constructor(onAnnotate) {
    this.#onAnnotate = onAnnotate;
  }

  /** Labels are only appended, so that a shortcut never changes its label. */
  setChoices(choices) {
    const added = choices.filter((choice) => !this.#choices.includes(choice));
    if (!added.length) return;
    this.#choices.push(...added);
    this.#buttons = this.#choices.map((label, index) => this.#createButton(label, DIGITS[index]));
    setChildren(
      getElement("controls"),
      createElement("div", { class: "choices" }, this.#buttons, this.#createCustomLabelForm()),
    );
  }

  showRecording(recording) {
    this.#buttons.forEach((button, index) => {
      button.ariaPressed = this.#choices[index] === recording.correction?.label;
    });
  }

  getAnnotationForKey(digit) {
    const label = this.#choices[DIGITS.indexOf(digit)];
    return label === undefined ? null : { label };
  }

  #createButton(label, digit) {
    // Ignore the second click of a double click, which would label the next recording before it is played.
    const button = createElement(
      "button",
      { onclick: (event) => event.detail > 1 || this.#onAnnotate({ label }) },
      createTag(label),
    );
    if (digit) {
      button.ariaKeyShortcuts = digit;
      button.append(createElement("kbd", { "aria-hidden": true }, digit));
    }
    return button;
  }

  #createCustomLabelForm() {
    const placeholder = "Other label";
    const input = createElement("input", {
      type: "text",
      placeholder,
      "aria-label": placeholder,
      required: "",
    });
    const submitAnnotation = (event) => {
      event.preventDefault();
      this.#onAnnotate({ label: input.value });
      input.value = "";
    };
    return createElement(
      "form",
      { onsubmit: submitAnnotation },
      input,
      createElement("button", { "aria-label": "Assign this label" }, "+"),
    );
  }
}

class RatingFields {
  #inputs = new Map();
  #displayedKey = "";
  #onAnnotate;

  constructor(onAnnotate) {
    this.#onAnnotate = onAnnotate;
  }

  setChoices(targets) {
    if (this.#inputs.size) return;
    this.#inputs = new Map(targets.map((target) => [target, createElement("input", { type: "number", step: "any" })]));
    const fields = [...this.#inputs].map(([target, input]) => createElement("label", {}, target, input));
    const save = createElement("button", { class: "primary" }, "Save");
    setChildren(
      getElement("controls"),
      createElement("form", { class: "ratings", onsubmit: (event) => this.#submitAnnotation(event) }, fields, save),
    );
  }

  /** Keep unsaved input unless the recording or its correction has changed. */
  showRecording({ row, correction }) {
    const displayedKey = JSON.stringify([row, correction]);
    if (displayedKey === this.#displayedKey) return;
    this.#displayedKey = displayedKey;
    for (const [target, input] of this.#inputs) input.value = correction?.[target] ?? "";
  }

  getAnnotationForKey(key) {
    if (/^[-.\d]$/.test(key)) this.#inputs.values().next().value.focus(); // the key is then typed there
    return null;
  }

  #submitAnnotation(event) {
    event.preventDefault();
    this.#onAnnotate(Object.fromEntries([...this.#inputs].map(([target, input]) => [target, input.value])));
  }
}

export const CONTROLS_BY_TASK = { classes: LabelButtons, numbers: RatingFields };

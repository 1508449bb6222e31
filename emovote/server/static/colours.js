// Label colours. Common emotions get their conventional colours. The label's text is always shown too.

import { createElement } from "./dom.js";

const CONVENTIONAL_COLOURS = [
  [/^ang/i, "red"],
  [/^(hap|joy)/i, "amber"],
  [/^sad/i, "blue"],
  [/^dis/i, "green"],
  [/^(fea|anx)/i, "violet"],
  [/^sur/i, "pink"],
  [/^calm/i, "teal"],
  [/^bor/i, "brown"],
  [/^neu/i, "slate"],
];
const PALETTE = ["teal", "pink", "olive", "brown", "violet", "green", "amber", "blue", "red", "slate"];
const colours = new Map();

/** Assign colours to `labels`. Conventional colours go first, so that no other label takes them. */
export function assignColours(labels) {
  for (const label of labels) {
    const conventional = CONVENTIONAL_COLOURS.find(([pattern]) => pattern.test(label));
    if (conventional && !colours.has(label)) colours.set(label, conventional[1]);
  }
  for (const label of labels.filter((candidate) => !colours.has(candidate))) {
    const usedColours = new Set(colours.values());
    colours.set(label, PALETTE.find((colour) => !usedColours.has(colour)) ?? PALETTE[colours.size % PALETTE.length]);
  }
}

export function getColour(label) {
  assignColours([label]);
  return `var(--${colours.get(label)})`;
}

export const createTag = (text, colour = getColour(text)) =>
  createElement("span", { class: "tag", "--colour": colour }, text);

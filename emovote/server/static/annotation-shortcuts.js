// The annotation UI's keyboard shortcuts. Keys that the focused control uses are not intercepted.

import { getElement } from "./dom.js";

/** `actions` maps each shortcut's name to its handler. `handleDigit` receives all other keys. */
export function registerShortcuts(actions) {
  document.addEventListener("keydown", (event) => {
    if (getElement("annotate-view").hidden || !getElement("enable-shortcuts").checked || isHandledByControl(event))
      return;
    if (event.altKey || ((event.ctrlKey || event.metaKey) && event.key !== "z")) return;
    const action = findAction(event, actions);
    // Key repeat may navigate, but must not label or undo several recordings.
    const mayRepeat = action === actions.next || action === actions.previous;
    if (action) {
      event.preventDefault();
      if (mayRepeat || !event.repeat) action();
    } else if (!event.repeat) {
      actions.handleDigit(getDigit(event));
    }
  });
}

function findAction(event, { toggle, replay, previous, next, undo, clear }) {
  const listBindings = getElement("queue-rows").contains(event.target) ? { arrowup: previous, arrowdown: next } : {};
  const navigationBindings = { arrowleft: previous, arrowright: next, ...listBindings };
  const bindings = { " ": toggle, r: replay, u: undo, delete: clear, backspace: clear, ...navigationBindings };
  return event.ctrlKey || event.metaKey ? undo : bindings[event.key.toLowerCase()];
}

/** Use the key code, because on AZERTY keyboards the digit keys produce symbols without Shift. */
function getDigit(event) {
  return event.code.match(/^Digit(\d)$/)?.[1] ?? event.key;
}

function isHandledByControl({ target, key }) {
  if (target.matches("select")) return !/^\d$/.test(key);
  if (target.matches("input:not([type=range], [type=checkbox])")) return true;
  if (target.matches("[type=range]")) return key.startsWith("Arrow");
  return key === " " && target.matches("button, input") && !target.closest(".rows");
}

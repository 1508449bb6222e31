// DOM helpers. Strings are always inserted as text, never as markup.

export const getElement = (id) => document.getElementById(id);

/** `attributes` may include CSS variables ("--start") and listeners ("onclick"). Null children are skipped. */
export function createElement(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("--")) node.style.setProperty(name, value);
    else if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  setChildren(node, ...children);
  return node;
}

export function setChildren(parent, ...children) {
  parent.replaceChildren(...children.flat().filter((child) => child !== null));
}

/** Skip unchanged text, because a screen reader announces a live region on every write. */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

/** Unlike `disabled`, `aria-disabled` keeps the keyboard focus. The listener must check `isEnabled`. */
export function setEnabled(button, enabled) {
  button.setAttribute("aria-disabled", !enabled);
}

export const isEnabled = (button) => button.getAttribute("aria-disabled") !== "true";

export const announceText = (text) => setText(getElement("announcement"), text);

export const showError = (text) => setText(getElement("error-message"), text);

/** Mark one button of a list as current. Only that one is a tab stop, and it is scrolled into the list's view. */
export function setCurrentItem(list, index) {
  const hadFocus = list.contains(document.activeElement);
  list.querySelectorAll("button").forEach((button, buttonIndex) => {
    button.tabIndex = buttonIndex === index ? 0 : -1;
    button.ariaCurrent = buttonIndex === index ? "true" : null;
  });
  const current = list.children[index];
  if (!current) return;
  const minScrollTop = current.offsetTop + current.offsetHeight - list.clientHeight;
  list.scrollTop = Math.max(minScrollTop, Math.min(list.scrollTop, current.offsetTop));
  if (hadFocus) current.firstChild.focus({ preventScroll: true });
}
